# Libraries come from the system if it has them, and otherwise as pinned releases.

include(FetchContent)
if(POLICY CMP0135)
  cmake_policy(SET CMP0135 NEW)
endif()

# Unpacks a release without running its CMake files, which would add their own targets and install rules, and sets
# `source` to its folder.
macro(flashgrad_unpack name url sha256)
  message(STATUS "flashgrad: ${name} is not installed, so it is fetched from ${url}")
  FetchContent_Declare(flashgrad_${name} URL ${url} URL_HASH SHA256=${sha256} SOURCE_SUBDIR no-cmake)
  FetchContent_MakeAvailable(flashgrad_${name})
  set(source ${flashgrad_${name}_SOURCE_DIR})
endmacro()

# Defines `alias` from a folder of headers and any sources.
function(flashgrad_fetched alias headers)
  string(MAKE_C_IDENTIFIER flashgrad_${alias} target)
  if(ARGN)
    add_library(${target} STATIC EXCLUDE_FROM_ALL ${ARGN})
    target_include_directories(${target} SYSTEM PRIVATE ${headers} ${headers}/..)
  else()
    add_library(${target} INTERFACE)
  endif()
  target_include_directories(${target} SYSTEM INTERFACE ${headers})
  add_library(${alias} ALIAS ${target})
endfunction()

find_package(Threads REQUIRED)

find_package(fmt 8 QUIET)
if(NOT TARGET fmt::fmt)
  flashgrad_unpack(fmt https://github.com/fmtlib/fmt/releases/download/10.2.1/fmt-10.2.1.zip
    312151a2d13c8327f5c9c586ac6cf7cddc1658e8f53edae0ec56509c8fa516c9)
  flashgrad_fetched(fmt::fmt ${source}/include ${source}/src/format.cc)
endif()

# Eigen accepts a request only for its own major version.
find_package(Eigen3 5 QUIET NO_MODULE)
if(NOT TARGET Eigen3::Eigen)
  find_package(Eigen3 3.4 QUIET NO_MODULE)
endif()
if(NOT TARGET Eigen3::Eigen)
  flashgrad_unpack(eigen https://gitlab.com/libeigen/eigen/-/archive/3.4.0/eigen-3.4.0.tar.gz
    8586084f71f9bde545ee7fa6d00288b264a2b7ac3607b974e54d13e7162c1c72)
  flashgrad_fetched(Eigen3::Eigen ${source})
endif()

find_package(nlohmann_json 3.10 QUIET)
if(NOT TARGET nlohmann_json::nlohmann_json)
  flashgrad_unpack(json https://github.com/nlohmann/json/releases/download/v3.11.3/json.tar.xz
    d6c65aca6b1ed68e7a182f4757257b107ae403032760ed6ef121c9d55e81757d)
  flashgrad_fetched(nlohmann_json::nlohmann_json ${source}/include)
endif()

find_package(CLI11 2.1 QUIET)
if(FLASHGRAD_PROGRAMS AND NOT TARGET CLI11::CLI11)
  flashgrad_unpack(cli11 https://github.com/CLIUtils/CLI11/archive/refs/tags/v2.4.2.tar.gz
    f2d893a65c3b1324c50d4e682c0cdc021dd0477ae2c048544f39eed6654b699a)
  flashgrad_fetched(CLI11::CLI11 ${source}/include)
endif()

# Only its headers are used, so that an installation needs no further library.
find_path(FLASHGRAD_TOML_INCLUDE_DIR toml++/toml.h)
if(FLASHGRAD_TOML_INCLUDE_DIR)
  flashgrad_fetched(flashgrad::toml ${FLASHGRAD_TOML_INCLUDE_DIR})
elseif(FLASHGRAD_PROGRAMS)
  flashgrad_unpack(toml https://github.com/marzer/tomlplusplus/archive/refs/tags/v3.4.0.tar.gz
    8517f65938a4faae9ccf8ebb36631a38c1cadfb5efa85d9a72e15b9e97d25155)
  flashgrad_fetched(flashgrad::toml ${source}/include)
endif()

if(FLASHGRAD_TESTS)
  find_package(GTest 1.11 QUIET)
  if(NOT TARGET GTest::gtest)
    flashgrad_unpack(gtest https://github.com/google/googletest/archive/refs/tags/v1.14.0.tar.gz
      8ad598c73ad796e0d8280b082cebd82a630d73e73cd3c70057938a6501bba5d7)
    set(source ${source}/googletest)
    flashgrad_fetched(GTest::gtest ${source}/include ${source}/src/gtest-all.cc)
    flashgrad_fetched(GTest::gtest_main ${source}/include ${source}/src/gtest-all.cc ${source}/src/gtest_main.cc)
  endif()
endif()

# Boost.Context switches the emulator's fibers. It is written in assembly, so it needs its own build.
if(FLASHGRAD_TESTS AND FLASHGRAD_EMULATOR)
  find_package(Boost QUIET CONFIG COMPONENTS context)
  if(NOT TARGET Boost::context)
    flashgrad_unpack(boost https://github.com/boostorg/boost/releases/download/boost-1.87.0/boost-1.87.0-cmake.tar.xz
      7da75f171837577a52bbf217e17f8ea576c7c246e4594d617bfde7fafd408be5)
    set(BOOST_INCLUDE_LIBRARIES context)
    add_subdirectory(${source} ${PROJECT_BINARY_DIR}/boost EXCLUDE_FROM_ALL)
  endif()
endif()

if(FLASHGRAD_OPENMP)
  find_package(OpenMP COMPONENTS CXX)
endif()
if(FLASHGRAD_BLAS)
  find_library(FLASHGRAD_OPENBLAS openblas PATH_SUFFIXES openblas-openmp)
endif()
if(FLASHGRAD_ONEDNN)
  find_path(FLASHGRAD_ONEDNN_INCLUDE_DIR dnnl.hpp)
  find_library(FLASHGRAD_ONEDNN_LIBRARY dnnl)
endif()

# PCRE2 cuts text into words for a BPE.
add_library(flashgrad_pcre2 INTERFACE)
find_path(FLASHGRAD_PCRE2_INCLUDE_DIR pcre2.h)
find_library(FLASHGRAD_PCRE2_LIBRARY pcre2-8)
if(FLASHGRAD_PCRE2_INCLUDE_DIR AND FLASHGRAD_PCRE2_LIBRARY)
  target_include_directories(flashgrad_pcre2 SYSTEM INTERFACE ${FLASHGRAD_PCRE2_INCLUDE_DIR})
  target_link_libraries(flashgrad_pcre2 INTERFACE ${FLASHGRAD_PCRE2_LIBRARY})
elseif(FLASHGRAD_PROGRAMS)
  set(PCRE2_BUILD_PCRE2GREP OFF CACHE INTERNAL "")
  set(PCRE2_BUILD_TESTS OFF CACHE INTERNAL "")
  set(PCRE2_STATIC_PIC ON CACHE INTERNAL "")
  set(PCRE2_SUPPORT_JIT ON CACHE INTERNAL "")
  flashgrad_unpack(pcre2 https://github.com/PCRE2Project/pcre2/releases/download/pcre2-10.44/pcre2-10.44.tar.bz2
    d34f02e113cf7193a1ebf2770d3ac527088d485d4e047ed10e5d217c6ef5de96)
  add_subdirectory(${source} ${PROJECT_BINARY_DIR}/pcre2 EXCLUDE_FROM_ALL)
  target_link_libraries(flashgrad_pcre2 INTERFACE pcre2-8-static)
endif()

# utf8proc decodes and encodes UTF-8, and normalises text for the tokenizers that ask for NFC.
add_library(flashgrad_utf8proc INTERFACE)
find_path(FLASHGRAD_UTF8PROC_INCLUDE_DIR utf8proc.h)
find_library(FLASHGRAD_UTF8PROC_LIBRARY utf8proc)
if(FLASHGRAD_UTF8PROC_INCLUDE_DIR AND FLASHGRAD_UTF8PROC_LIBRARY)
  target_include_directories(flashgrad_utf8proc SYSTEM INTERFACE ${FLASHGRAD_UTF8PROC_INCLUDE_DIR})
  target_link_libraries(flashgrad_utf8proc INTERFACE ${FLASHGRAD_UTF8PROC_LIBRARY})
elseif(FLASHGRAD_PROGRAMS)
  enable_language(C)
  flashgrad_unpack(utf8proc https://github.com/JuliaStrings/utf8proc/archive/refs/tags/v2.9.0.tar.gz
    18c1626e9fc5a2e192311e36b3010bfc698078f692888940f1fa150547abb0c1)
  flashgrad_fetched(utf8proc::static ${source} ${source}/utf8proc.c)
  target_link_libraries(flashgrad_utf8proc INTERFACE utf8proc::static)
endif()

# libcsv parses tables. It is under the LGPL, so it stays a shared library of its own, also where it is fetched.
add_library(flashgrad_csv INTERFACE)
find_path(FLASHGRAD_CSV_INCLUDE_DIR csv.h)
find_library(FLASHGRAD_CSV_LIBRARY ${CMAKE_SHARED_LIBRARY_PREFIX}csv${CMAKE_SHARED_LIBRARY_SUFFIX})
if(FLASHGRAD_CSV_INCLUDE_DIR AND FLASHGRAD_CSV_LIBRARY)
  target_include_directories(flashgrad_csv SYSTEM INTERFACE ${FLASHGRAD_CSV_INCLUDE_DIR})
  target_link_libraries(flashgrad_csv INTERFACE ${FLASHGRAD_CSV_LIBRARY})
elseif(FLASHGRAD_PROGRAMS)
  enable_language(C)
  flashgrad_unpack(csv https://downloads.sourceforge.net/project/libcsv/libcsv/libcsv-3.0.3/libcsv-3.0.3.tar.gz
    d9c0431cb803ceb9896ce74f683e6e5a0954e96ae1d9e4028d6e0f967bebd7e4)
  add_library(flashgrad_fetched_csv SHARED ${source}/libcsv.c)
  set_target_properties(flashgrad_fetched_csv PROPERTIES OUTPUT_NAME csv SOVERSION 3 C_VISIBILITY_PRESET default)
  target_include_directories(flashgrad_fetched_csv SYSTEM PUBLIC ${source})
  target_link_libraries(flashgrad_csv INTERFACE flashgrad_fetched_csv)
endif()

# zlib's CRC-32 is the checkpoints' checksum.
find_package(ZLIB 1.2.9 QUIET)
if(NOT TARGET ZLIB::ZLIB)
  enable_language(C)
  flashgrad_unpack(zlib https://github.com/madler/zlib/releases/download/v1.3.1/zlib-1.3.1.tar.gz
    9a93b2b7dfdac77ceba5a558a580e74667dd6fede4585b91eefb60f03b72df23)
  flashgrad_fetched(ZLIB::ZLIB ${source} ${source}/crc32.c)
endif()

# glibc holds iconv. Where GNU's separate library is installed too, its header is the one that gets included.
add_library(flashgrad_iconv INTERFACE)
find_library(FLASHGRAD_ICONV iconv)
if(FLASHGRAD_ICONV)
  target_link_libraries(flashgrad_iconv INTERFACE ${FLASHGRAD_ICONV})
endif()
