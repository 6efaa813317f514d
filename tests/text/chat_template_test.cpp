#include "text/chat/chat_template.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <fstream>

namespace lockstep {
namespace {

class TemplateFiles : public testing::Test {
 protected:
  void SetUp() override { ASSERT_NE(mkdtemp(folder_.data()), nullptr); }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  std::string default_after_writing(const std::string& file, const std::string& content) const {
    std::ofstream(folder_ + "/" + file) << content;
    return read_chat_templates(folder_)["default"];
  }

 private:
  std::string folder_ = std::filesystem::temp_directory_path() / "lockstep-test-XXXXXX";
};

TEST_F(TemplateFiles, AProcessorsCountsOnlyWhereTheTokenizerHasNone) {
  EXPECT_EQ(default_after_writing("chat_template.json", R"({"chat_template": "processor"})"), "processor");
  EXPECT_EQ(default_after_writing("tokenizer_config.json", R"({"chat_template": null})"), "processor");
  EXPECT_EQ(default_after_writing("tokenizer_config.json", R"({"chat_template": "config"})"), "config");
  EXPECT_EQ(default_after_writing("chat_template.jinja", "file"), "file");
}

}  // namespace
}  // namespace lockstep
