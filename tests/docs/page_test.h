// What the checks of a page may call. It follows the page's own includes, so that it hides none that are missing.
#pragma once

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <sstream>
#include <string>
#include <vector>

namespace page_test {

/// While it lives, the program works in a new folder, and its standard output goes to a file there.
class Scratch {
 public:
  Scratch() {
    if (mkdtemp(folder_.data()) == nullptr) throw std::runtime_error("cannot make " + folder_);
    std::filesystem::current_path(folder_);
    if (std::freopen("printed", "a", stdout) == nullptr) throw std::runtime_error("cannot keep standard output");
  }
  ~Scratch() {
    std::error_code ignored;
    std::filesystem::remove_all(folder_, ignored);
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

 private:
  std::string folder_ = std::filesystem::temp_directory_path() / "flashgrad-page-XXXXXX";
};

/// What has gone to standard output since the last call.
inline std::string printed() {
  std::cout.flush();
  std::ostringstream text;
  text << std::ifstream("printed").rdbuf();
  std::filesystem::resize_file("printed", 0);
  std::cerr << text.str();  // for whoever reads why a check failed
  return text.str();
}

inline bool has(const std::string& text, const std::string& part) { return text.find(part) != std::string::npos; }

inline void write_repeated(const std::filesystem::path& path, const std::string& text, int times) {
  std::ofstream file(path);
  for (int i = 0; i < times; ++i) file << text;
}

/// Calls a `main` with these words as its arguments, and returns what it printed. Throws unless it succeeds.
inline std::string run_command(int (*program)(int, char**), const std::string& arguments) {
  std::vector<std::string> words = {"own-gpt"};
  std::istringstream stream(arguments);
  for (std::string word; stream >> word;) words.push_back(word);
  std::vector<char*> pointers(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) pointers[i] = words[i].data();
  printed();
  if (program(static_cast<int>(words.size()), pointers.data()) != 0) throw std::runtime_error("failed: " + arguments);
  return printed();
}

/// Flags of `train` for a run that takes a moment.
inline const std::string small_run =
    " --preset tiny-fast --layers 1 --width 16 --context 16 --batch 8 --device cpu --dtype float32 --threads 1";

}  // namespace page_test
