#include "text/grammar/formats.h"

#include <map>

namespace lockstep::grammar {
namespace {

std::map<std::string, std::string, std::less<>> all_formats() {
  const std::string year = R"((?!0000)\d{4})";
  const std::string multiple_of_4 = "(0[48]|[2468][048]|[13579][26])";
  const std::string date =
      "(" + year +
      R"(-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|()" + R"(\d\d)" +
      multiple_of_4 + "|" + multiple_of_4 + "00)-02-29)";
  const std::string clock = R"(([01]\d|2[0-3]):[0-5]\d)";
  const std::string time = clock + R"(:[0-5]\d(\.\d{1,9})?(Z|[+-])" + clock + ")";
  const std::string period_time = R"(T(\d{1,6}H(\d{1,6}M(\d{1,6}S)?)?|\d{1,6}M(\d{1,6}S)?|\d{1,6}S))";
  const std::string period_date = R"((\d{1,4}Y(\d{1,4}M(\d{1,6}D)?)?|\d{1,4}M(\d{1,6}D)?|\d{1,6}D))";
  const std::string octet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  const std::string ipv4 = octet + "(\\." + octet + "){3}";
  const std::string label = "[A-Za-z0-9]+(-+[A-Za-z0-9]+)*";
  const std::string domain = "(" + label + "\\.)*" + label;
  const std::string port = R"([1-9]\d{0,3}|[1-5]\d{4}|6[0-4]\d{3})";
  const std::string in_uri = R"(([\w.~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})*)";
  const std::string uri = "https?://" + domain + "(:(" + port + "))?([/?]" + in_uri + ")?(#" + in_uri + ")?";
  const auto uuid = [](const std::string& version, const std::string& variant) {
    const std::string hex = "[0-9a-fA-F]";
    return hex + "{8}-" + hex + "{4}-" + version + hex + "{3}-" + variant + hex + "{3}-" + hex + "{12}";
  };
  // Eight groups, or at most seven with "::" standing for the rest.
  const std::string group = "[0-9a-fA-F]{1,4}";
  const auto groups = [&](int least, int most) {
    return group + "(:" + group + "){" + std::to_string(least - 1) + "," + std::to_string(most - 1) + "}";
  };
  std::string ipv6 = groups(8, 8);
  for (int before = 0; before < 8; ++before)
    ipv6 += "|" + (before > 0 ? groups(before, before) : "") +
            "::" + (before < 7 ? "(" + groups(1, 7 - before) + ")?" : "");

  std::map<std::string, std::string, std::less<>> formats = {
      {"date", date},
      {"time", time},
      {"date-time", date + "T" + time},
      {"duration", "P(" + period_date + "(" + period_time + ")?|" + period_time + R"(|\d{1,4}W))"},
      {"email", R"([\w%+'-]+(\.[\w%+'-]+)*@)" + domain + "\\.[A-Za-z]{2,}"},
      {"hostname", "(?=.{1,63}$)" + domain},  // So no label is too long either.
      {"ipv4", ipv4},
      {"ipv6", ipv6},
      {"ipvanyaddress", ipv4 + "|" + ipv6},
      {"uri", uri},
      {"uuid", uuid("[0-9a-fA-F]", "[0-9a-fA-F]")},
      {"base64", "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/][AQgw]==|[A-Za-z0-9+/]{2}[AEIMQUYcgkosw048]=)?"},
  };
  for (const std::string version : {"1", "3", "4", "5", "6", "7", "8"})
    formats["uuid" + version] = uuid(version, "[89abAB]");
  return formats;
}

}  // namespace

std::optional<std::string> regex_of_format(std::string_view name) {
  static const auto kFormats = all_formats();
  const auto found = kFormats.find(name);
  return found == kFormats.end() ? std::nullopt : std::optional(found->second);
}

bool is_free_format(std::string_view name) {
  return name == "password" || name == "binary" || name == "path";
}

}  // namespace lockstep::grammar
