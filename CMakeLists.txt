cmake_minimum_required(VERSION 3.18)
project(rankscope LANGUAGES C CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
option(RANKSCOPE_WERROR "Treat compiler warnings as errors" OFF)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# Analysis works everywhere, so the parsers are portable. Recording is for Linux.
file(GLOB_RECURSE SOURCES CONFIGURE_DEPENDS native/*.cpp native/*.c)
if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  list(FILTER SOURCES INCLUDE REGEX "native/(module\\.cpp|parsers/)")
endif()

# Link-time optimisation folds CPython's frame layout into the stack walk of every hook.
nanobind_add_module(_native LTO NOMINSIZE NB_SUPPRESS_WARNINGS ${SOURCES})
target_include_directories(_native PRIVATE native)
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_compile_options(_native PRIVATE -Wall -Wextra $<$<BOOL:${RANKSCOPE_WERROR}>:-Werror>)
install(TARGETS _native LIBRARY DESTINATION rankscope)
