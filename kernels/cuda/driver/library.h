// Libraries that are opened on first use, so that a machine without them can still run the rest.
#pragma once

#include <string>

namespace flashgrad::detail::cuda {

class Library {
 public:
  /// Looks on the loader's path, then in the toolkit that built flashgrad. Throws, naming `purpose`, if neither has it.
  Library(std::string file, const char* purpose);

  void* find(const char* symbol) const;
  /// Opens another library from this one's folder, if it is there.
  void open_neighbour(const std::string& file, const char* own_symbol) const;

 private:
  std::string file_;
  void* handle_;
};

}  // namespace flashgrad::detail::cuda

/// Declares a member that points to the function of that name in the member `library`.
#define FG_IMPORT(function) \
  decltype(&::function) function = reinterpret_cast<decltype(&::function)>(library.find(#function))
