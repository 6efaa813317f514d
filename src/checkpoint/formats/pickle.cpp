#include "checkpoint/formats/pickle.h"

#include <algorithm>
#include <cstring>

#include "core/error.h"

namespace lockstep {
namespace {

constexpr size_t kMaxAxes = 8;
constexpr size_t kMaxNameBytes = 256;

// As Python's pickletools names them.
enum class Opcode : uint8_t {
  Mark = '(',
  EmptyTuple = ')',
  Stop = '.',
  BinInt = 'J',
  BinInt1 = 'K',
  BinInt2 = 'M',
  None = 'N',
  BinPersId = 'Q',
  Reduce = 'R',
  BinUnicode = 'X',
  Build = 'b',
  Global = 'c',
  BinGet = 'h',
  LongBinGet = 'j',
  BinPut = 'q',
  LongBinPut = 'r',
  SetItem = 's',
  Tuple = 't',
  SetItems = 'u',
  EmptyDict = '}',
  Proto = 0x80,
  Tuple1 = 0x85,
  Tuple2 = 0x86,
  Tuple3 = 0x87,
  NewTrue = 0x88,
  NewFalse = 0x89,
  Long1 = 0x8a,
  ShortBinUnicode = 0x8c,
  StackGlobal = 0x93,
  Memoize = 0x94,
  Frame = 0x95,
};

enum class Kind {
  None,
  Integer,
  Text,
  Tuple,
  Dict,
  DictMaker,
  TensorMaker,
  ParameterMaker,
  StorageType,
  Storage,
  Tensor
};

// An unpickled object. Values refer to each other by index into Unpickler::values_, so neither reading nor
// destroying them recurses, however deeply the input nests.
struct Value {
  Kind kind = Kind::None;
  int64_t integer = 0;
  std::string_view text;
  std::vector<size_t>
      items;  // A Dict alternates keys and values. A Storage or Tensor holds its arguments' tuple.
};

class Unpickler {
 public:
  Unpickler(std::string_view input, const std::string& origin) : input_(input), origin_(origin) {}

  std::map<std::string, PickledTensor> state_dict() {
    for (auto opcode = Opcode{read<uint8_t>()}; opcode != Opcode::Stop; opcode = Opcode{read<uint8_t>()})
      step(opcode);
    const std::vector<size_t>& items = expect(pop(), Kind::Dict, "a dict").items;
    std::map<std::string, PickledTensor> tensors;
    for (size_t i = 0; i < items.size(); i += 2) {
      const std::string key = name(items[i], Kind::Text);
      if (values_[items[i + 1]].kind != Kind::Tensor) {
        fail("{}: the entry \"{}\" is not a tensor; expected a model's state dict alone", origin_,
             excerpt(key));
      }
      tensors[key] = tensor(values_[items[i + 1]]);
    }
    return tensors;
  }

 private:
  [[noreturn]] void broken(std::string_view expected) const {
    fail("{}: its pickle is not a state dict: expected {} by byte {}", origin_, expected, position_);
  }

  std::string_view take(size_t count) {
    if (count > input_.size() - position_) broken("more bytes");
    position_ += count;
    return input_.substr(position_ - count, count);
  }

  template <class Integer>
  Integer read() {
    Integer value = 0;
    take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

  std::string_view read_line() {
    const std::string_view line = take(input_.find('\n', position_) - position_);
    take(1);
    return line;
  }

  int64_t read_long() {
    const std::string_view bytes = take(read<uint8_t>());
    if (bytes.size() > sizeof(int64_t)) broken("a 64-bit integer");
    int64_t value = !bytes.empty() && (bytes.back() & 0x80) != 0 ? -1 : 0;
    std::memcpy(&value, bytes.data(), bytes.size());
    return value;
  }

  void push(Value value) {
    stack_.push_back(values_.size());
    values_.push_back(std::move(value));
  }

  size_t top() const {
    if (stack_.empty()) broken("a value");
    return stack_.back();
  }

  std::vector<size_t> pop(size_t count) {
    if (count > stack_.size()) broken("more values");
    std::vector<size_t> items(stack_.end() - static_cast<std::ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }

  size_t pop() { return pop(1).front(); }

  std::vector<size_t> pop_to_mark() {
    if (marks_.empty() || marks_.back() > stack_.size()) broken("a mark");
    const size_t mark = marks_.back();
    marks_.pop_back();
    return pop(stack_.size() - mark);
  }

  Value& expect(size_t index, Kind kind, std::string_view what) {
    if (values_[index].kind != kind) broken(what);
    return values_[index];
  }

  void recall(size_t key) {
    const auto found = memo_.find(key);
    if (found == memo_.end()) broken("a remembered value");
    stack_.push_back(found->second);
  }

  void set_items(const std::vector<size_t>& pairs) {
    if (pairs.size() % 2 != 0) broken("a value for each key");
    std::vector<size_t>& items = expect(top(), Kind::Dict, "a dict").items;
    items.insert(items.end(), pairs.begin(), pairs.end());
  }

  void push_global(std::string_view module, std::string_view name) {
    if (module == "collections" && name == "OrderedDict") return push({Kind::DictMaker});
    if (module == "torch._utils" && name == "_rebuild_tensor_v2") return push({Kind::TensorMaker});
    if (module == "torch._utils" && name == "_rebuild_parameter") return push({Kind::ParameterMaker});
    if (module == "torch" && name.ends_with("Storage")) return push({Kind::StorageType, 0, name});
    fail(
        "{}: its pickle refers to {}.{}, which a state dict does not need; nothing was run. Save the model's "
        "state_dict() alone, or as safetensors",
        origin_, excerpt(module), excerpt(name));
  }

  void reduce() {
    const size_t tuple = pop();
    const std::vector<size_t>& arguments = expect(tuple, Kind::Tuple, "arguments").items;
    const Kind function = values_[pop()].kind;
    if (function == Kind::DictMaker && arguments.empty()) return push({Kind::Dict});
    // A seventh argument would mark the tensor as negated or conjugated.
    if (function == Kind::TensorMaker && arguments.size() == 6)
      return push({.kind = Kind::Tensor, .items = {tuple}});
    if (function != Kind::ParameterMaker || arguments.empty()) broken("a dict or a tensor");
    stack_.push_back(arguments[0]);
  }

  void step(Opcode opcode) {
    switch (opcode) {
      case Opcode::Proto: take(1); break;
      case Opcode::Frame: take(8); break;
      case Opcode::Mark: marks_.push_back(stack_.size()); break;
      case Opcode::None: push({}); break;
      case Opcode::NewFalse: push({Kind::Integer, 0}); break;
      case Opcode::NewTrue: push({Kind::Integer, 1}); break;
      case Opcode::BinInt: push({Kind::Integer, read<int32_t>()}); break;
      case Opcode::BinInt1: push({Kind::Integer, read<uint8_t>()}); break;
      case Opcode::BinInt2: push({Kind::Integer, read<uint16_t>()}); break;
      case Opcode::Long1: push({Kind::Integer, read_long()}); break;
      case Opcode::BinUnicode: push({Kind::Text, 0, take(read<uint32_t>())}); break;
      case Opcode::ShortBinUnicode: push({Kind::Text, 0, take(read<uint8_t>())}); break;
      case Opcode::EmptyTuple: push({Kind::Tuple}); break;
      case Opcode::Tuple1: push({.kind = Kind::Tuple, .items = pop(1)}); break;
      case Opcode::Tuple2: push({.kind = Kind::Tuple, .items = pop(2)}); break;
      case Opcode::Tuple3: push({.kind = Kind::Tuple, .items = pop(3)}); break;
      case Opcode::Tuple: push({.kind = Kind::Tuple, .items = pop_to_mark()}); break;
      case Opcode::EmptyDict: push({Kind::Dict}); break;
      case Opcode::SetItem: set_items(pop(2)); break;
      case Opcode::SetItems: set_items(pop_to_mark()); break;
      case Opcode::BinPut: memo_[read<uint8_t>()] = top(); break;
      case Opcode::LongBinPut: memo_[read<uint32_t>()] = top(); break;
      case Opcode::Memoize: memo_.insert_or_assign(memo_.size(), top()); break;
      case Opcode::BinGet: recall(read<uint8_t>()); break;
      case Opcode::LongBinGet: recall(read<uint32_t>()); break;
      case Opcode::BinPersId: push({.kind = Kind::Storage, .items = pop(1)}); break;
      case Opcode::Reduce: reduce(); break;
      case Opcode::Build: pop(); break;  // Drops the state dict's _metadata: its modules' version numbers.
      case Opcode::Global: {
        const std::string_view module = read_line();
        push_global(module, read_line());
        break;
      }
      case Opcode::StackGlobal: {
        const std::vector<size_t> names = pop(2);
        push_global(name(names[0], Kind::Text), expect(names[1], Kind::Text, "a name").text);
        break;
      }
      default:
        fail("{}: its pickle has the opcode 0x{:02x} at byte {}, which a state dict does not need", origin_,
             static_cast<int>(opcode), position_ - 1);
    }
  }

  std::string name(size_t index, Kind kind) {
    const std::string_view text = expect(index, kind, "a name").text;
    if (text.size() > kMaxNameBytes) broken("a shorter name");
    return std::string(text);
  }

  int64_t integer(size_t index) { return expect(index, Kind::Integer, "an integer").integer; }

  Shape sizes(size_t index) {
    const std::vector<size_t>& items = expect(index, Kind::Tuple, "sizes").items;
    if (items.size() > kMaxAxes) broken("fewer axes");
    Shape shape;
    for (const size_t item : items) shape.push_back(integer(item));
    return shape;
  }

  PickledTensor tensor(const Value& value) {
    // `arguments` are those of _rebuild_tensor_v2: (storage, offset, shape, strides, requires_grad, hooks).
    // `storage` is the storage's persistent id: ("storage", type, key, device, elements).
    const std::vector<size_t>& arguments = values_[value.items[0]].items;
    const size_t storage_id = expect(arguments[0], Kind::Storage, "a storage").items[0];
    const std::vector<size_t>& storage = expect(storage_id, Kind::Tuple, "a storage's id").items;
    if (storage.size() != 5) broken("a storage's id");
    return {name(storage[1], Kind::StorageType),
            name(storage[2], Kind::Text),
            integer(storage[4]),
            integer(arguments[1]),
            sizes(arguments[2]),
            sizes(arguments[3])};
  }

  std::string_view input_;
  const std::string& origin_;
  size_t position_ = 0;
  std::vector<Value> values_;
  std::vector<size_t> stack_;
  std::vector<size_t> marks_;
  std::map<size_t, size_t> memo_;
};

}  // namespace

std::map<std::string, PickledTensor> parse_state_dict(std::string_view pickle, const std::string& origin) {
  return Unpickler(pickle, origin).state_dict();
}

}  // namespace lockstep
