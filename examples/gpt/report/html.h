// The parts that the report and the comparison are built from. Arguments are plain text unless their names say HTML.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace flashgrad::gpt::detail {

using Rows = std::vector<std::vector<std::string>>;

/// Text that stays text, in an element or in a quoted attribute.
std::string escape(std::string_view text);

std::string section(const std::string& heading, const std::string& note, const std::string& content_html);
std::string notice(const std::string& text);
std::string html_list(const std::vector<std::string>& items);
/// The first row holds the headings.
std::string html_table(const Rows& rows);

/// Whether `write_html` wrote this file.
bool is_own_page(const std::filesystem::path& file);
/// Replaces `file` atomically. The page forbids the browser to load anything or to run any script.
void write_html(const std::filesystem::path& file, const std::string& title, const std::string& subtitle,
                const std::string& body_html);

}  // namespace flashgrad::gpt::detail
