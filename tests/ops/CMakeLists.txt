include(table/table.cmake)

flashgrad_tests(ops DEVICES)
target_link_libraries(test-ops PRIVATE flashgrad_op_table Eigen3::Eigen)
set_source_files_properties(table_test.cpp PROPERTIES COMPILE_DEFINITIONS FLASHGRAD_SOURCES="${PROJECT_SOURCE_DIR}")

add_test(NAME ops-without-onednn COMMAND test-ops --gtest_filter=OpTable.Holds*:OpTable.MatchesPyTorch)
set_tests_properties(ops-without-onednn PROPERTIES LABELS cpu ENVIRONMENT FLASHGRAD_ONEDNN=0)

# Hands the table to tests/fixtures/ops.py.
flashgrad_program(export-op-cases EXCLUDE_FROM_ALL table/export.cpp)
target_link_libraries(export-op-cases PRIVATE flashgrad_op_table)
flashgrad_test_on_gpu(ops 7.5 "*OpTableOn*/float16")
