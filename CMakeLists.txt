cmake_minimum_required(VERSION 3.24)
project(wcacl VERSION 0.7.0 LANGUAGES CXX)

option(WCACL_SAMPLER_MODULE "Build the Python module _sampler" OFF)
option(WCACL_KERNELS_MODULE "Build the Python module _kernels" OFF)
option(WCACL_TESTS "Build the C++ tests, under ASan and UBSan" OFF)
option(WCACL_INSTALL "Install the headers and the package for find_package" ${PROJECT_IS_TOP_LEVEL})
option(WCACL_WERROR "Treat compiler warnings as errors" OFF)

# The sampler: headers alone, with no dependency.
add_library(wcacl INTERFACE)
add_library(wcacl::wcacl ALIAS wcacl)
target_include_directories(wcacl INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/csrc/include>)
target_compile_features(wcacl INTERFACE cxx_std_17)

if(WCACL_INSTALL)
  include(cmake/install.cmake)
endif()

add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow>")
set(CMAKE_COMPILE_WARNING_AS_ERROR ${WCACL_WERROR})

if(WCACL_SAMPLER_MODULE OR WCACL_KERNELS_MODULE)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
endif()

if(WCACL_SAMPLER_MODULE)
  pybind11_add_module(_sampler csrc/bindings/sampler.cpp)
  target_link_libraries(_sampler PRIVATE wcacl)
  # A fused multiply-add rounds differently, and a seed must mean the same on every platform.
  target_compile_options(_sampler PRIVATE -ffp-contract=off)
endif()

if(WCACL_KERNELS_MODULE)
  add_subdirectory(csrc/ops)
endif()

if(WCACL_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
