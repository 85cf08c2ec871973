flashgrad_layer(nn *.cpp)
