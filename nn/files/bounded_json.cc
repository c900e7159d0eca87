#include <remat/nn/files/bounded_json.h>

#include <remat/base/check.h>

#include <set>

namespace remat::internal {
namespace {

using nlohmann::json;

// The checks take a pass of their own. Given a callback, json::parse goes through an object's members each time that
// one of them ends, which is quadratic.
class JsonChecker final : public json::json_sax_t {
 public:
  JsonChecker(size_t most_levels, const char* subject) : most_levels_(most_levels), subject_(subject) {}

  bool start_object(size_t /*elements*/) override { return enter(); }
  bool start_array(size_t /*elements*/) override { return enter(); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }
  bool key(std::string& name) override {
    require(names_by_level_.back().insert(name).second, subject_, " names \"", std::string_view(name).substr(0, 200),
            "\" twice");
    return true;
  }
  bool parse_error(size_t /*position*/, const std::string& /*token*/, const json::exception& error) override {
    fail(subject_, " is not valid JSON: ", std::string_view(error.what()).substr(0, 200));
  }

  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(json::number_integer_t /*value*/) override { return true; }
  bool number_unsigned(json::number_unsigned_t /*value*/) override { return true; }
  bool number_float(json::number_float_t /*value*/, const std::string& /*text*/) override { return true; }
  bool string(std::string& /*value*/) override { return true; }
  bool binary(json::binary_t& /*value*/) override { return true; }

 private:
  bool enter() {
    require(names_by_level_.size() < most_levels_, subject_, " is nested too deeply");
    names_by_level_.emplace_back();
    return true;
  }
  bool leave() {
    names_by_level_.pop_back();
    return true;
  }

  size_t most_levels_;
  const char* subject_;
  std::vector<std::set<std::string>> names_by_level_;
};

}  // namespace

json parse_bounded_json(const std::string& text, size_t most_levels, const char* subject) {
  JsonChecker checker(most_levels, subject);
  json::sax_parse(text, &checker);
  return json::parse(text);
}

}  // namespace remat::internal
