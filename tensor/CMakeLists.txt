flashgrad_layer(tensor *.cpp)
target_link_libraries(flashgrad_tensor PRIVATE nlohmann_json::nlohmann_json)
