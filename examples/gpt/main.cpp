#include <flashgrad/gpt/command_line.h>

int main(int argc, char** argv) { return flashgrad::gpt::command_line(argc, argv); }
