cmake_minimum_required(VERSION 3.18)
project(generate LANGUAGES CXX)

find_package(tandem 0.1 REQUIRED)
add_executable(generate generate.cc)
target_link_libraries(generate PRIVATE tandem::engine)
