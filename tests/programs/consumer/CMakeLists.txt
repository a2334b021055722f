# A project that uses an installed Sidestep, in the ways most likely to lose it.
cmake_minimum_required(VERSION 3.13)
project(consumer C)

find_package(MPI REQUIRED)
find_package(Sidestep 999 QUIET)
if(Sidestep_FOUND)
    message(FATAL_ERROR "Sidestep ${Sidestep_VERSION} passed for a later release")
endif()
find_package(Sidestep 0.1 REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(by_pkg_config REQUIRED IMPORTED_TARGET sidestep-mpi)
string(APPEND CMAKE_EXE_LINKER_FLAGS " -Wl,--as-needed")

# The programs name no alltoall themselves, and list the MPI first.
file(GLOB sources ../support/*.c)
add_library(support SHARED ${sources})
target_compile_definitions(support PUBLIC _GNU_SOURCE)
target_include_directories(support PUBLIC ../support)
target_link_libraries(support PUBLIC MPI::MPI_C)

add_executable(by_package ../simple.c)
target_link_libraries(by_package MPI::MPI_C support Sidestep::mpi)
add_executable(by_pkg_config ../simple.c)
target_link_libraries(by_pkg_config MPI::MPI_C support PkgConfig::by_pkg_config)

add_executable(version version.c)
target_link_libraries(version Sidestep::sidestep)
