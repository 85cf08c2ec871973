# The tests and the benchmark both include this, since either may be built without the other.
include_guard(GLOBAL)

add_library(flashgrad_op_table OBJECT ${CMAKE_CURRENT_LIST_DIR}/cases.cpp ${CMAKE_CURRENT_LIST_DIR}/rows.cpp)
target_link_libraries(flashgrad_op_table PRIVATE flashgrad flashgrad_flags)
flashgrad_optimize(flashgrad_op_table 1)
