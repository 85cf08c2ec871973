flashgrad_layer(autograd *.cpp gradcheck/*.cpp)
