cmake_minimum_required(VERSION 3.22)
project(consumer CXX)

find_package(flashgrad 0.1 REQUIRED)
add_executable(consumer main.cpp)
target_link_libraries(consumer PRIVATE flashgrad::flashgrad flashgrad::gpt)
target_include_directories(consumer SYSTEM PRIVATE ${EIGEN_HEADERS})
