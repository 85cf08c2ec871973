# Copy this folder, and build it on an installed flashgrad:
#   cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
cmake_minimum_required(VERSION 3.22)
project(own-gpt CXX)

find_package(flashgrad 0.1 REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(own-gpt ${sources})
target_link_libraries(own-gpt PRIVATE flashgrad::gpt)
