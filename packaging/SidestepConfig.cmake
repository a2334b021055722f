# Sidestep::sidestep  the C API, sidestep.h
# Sidestep::mpi       takes the alltoalls of an unmodified MPI program
# Sidestep::command   the sidestep command

if(CMAKE_VERSION VERSION_LESS 3.13)
    set(${CMAKE_FIND_PACKAGE_NAME}_FOUND FALSE)
    set(${CMAKE_FIND_PACKAGE_NAME}_NOT_FOUND_MESSAGE "Sidestep needs CMake 3.13 or later")
    return()
endif()
if(TARGET Sidestep::sidestep)
    return()
endif()

# Links are followed first, as /lib may lead to /usr/lib.
get_filename_component(_sidestep "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
get_filename_component(_sidestep "${_sidestep}/../../.." ABSOLUTE)

add_library(Sidestep::sidestep SHARED IMPORTED)
set_target_properties(Sidestep::sidestep PROPERTIES
    IMPORTED_LOCATION "${_sidestep}/lib/@SONAME@"
    IMPORTED_SONAME "@SONAME@"
    INTERFACE_INCLUDE_DIRECTORIES "${_sidestep}/include")

# As a link option it comes ahead of the MPI, in whatever order the targets are listed, and
# --as-needed cannot drop it from a program whose alltoalls are all in a library.
add_library(Sidestep::mpi SHARED IMPORTED)
set_target_properties(Sidestep::mpi PROPERTIES
    IMPORTED_LOCATION "${_sidestep}/lib/libsidestep_mpi.so"
    IMPORTED_SONAME "libsidestep_mpi.so"
    INTERFACE_LINK_OPTIONS "LINKER:--push-state,--no-as-needed,${_sidestep}/lib/libsidestep_mpi.so,--pop-state")

add_executable(Sidestep::command IMPORTED)
set_target_properties(Sidestep::command PROPERTIES IMPORTED_LOCATION "${_sidestep}/bin/sidestep")

unset(_sidestep)
