// Rank 1 exits with the given status, while rank 0 is waiting for it or busy with something else.
#include <flashgrad/flashgrad.h>

#include <iostream>
#include <thread>

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  try {
    if (flashgrad::distributed::rank() == 1) return std::stoi(argv[1]);
    if (std::string(argv[2]) == "busy") std::this_thread::sleep_for(std::chrono::hours(1));
    flashgrad::distributed::barrier();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
