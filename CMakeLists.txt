cmake_minimum_required(VERSION 3.20)
project(rapidmoe LANGUAGES CXX)

option(RAPIDMOE_DEVELOP "Warn strictly and, where SIMDe is installed, add the emulated AVX-512 kernels for the tests" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(PYBIND11_FINDPYTHON ON)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

include_directories(${PROJECT_SOURCE_DIR})
# Implicit fused multiply-adds would make a row's result depend on which loop variant it fell into.
add_compile_options(-O3 -ffp-contract=off -fno-math-errno -fno-trapping-math)
if(RAPIDMOE_DEVELOP)
  add_compile_options(-Wall -Wextra)
endif()

function(add_extension target folder)
  pybind11_add_module(${target} NO_EXTRAS ${ARGN})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${target})
  target_link_libraries(${target} PRIVATE Threads::Threads)
  install(TARGETS ${target} DESTINATION rapidmoe/${folder})
endfunction()

add_extension(shm shm shm/bindings.cpp)

set(csrc kernels/cpu/csrc)
set(launches
  ${csrc}/module.cpp ${csrc}/dense.cpp ${csrc}/attention.cpp ${csrc}/gated_delta.cpp ${csrc}/matrices.cpp
  ${csrc}/sparse_attention.cpp ${csrc}/entries.cpp ${csrc}/streams.cpp
  ${csrc}/router.cpp ${csrc}/moe.cpp ${csrc}/arbiter.cpp ${csrc}/handoff.cpp)
add_extension(kernels kernels/cpu ${launches}
  ${csrc}/experts.cpp ${csrc}/experts_gate_up.cpp ${csrc}/experts_down.cpp ${csrc}/blocks.cpp ${csrc}/refiner.cpp
  ${csrc}/misses.cpp ${csrc}/staging.cpp ${csrc}/panels.cpp ${csrc}/quantize.cpp ${csrc}/pool.cpp
  ${csrc}/dispatch.cpp ${csrc}/isa/portable.cpp)

# Most of a launch's compile time goes into pybind11's templates. As one unit, the launches instantiate them only once.
# Their file-local names must therefore differ.
set_target_properties(kernels PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${launches} PROPERTIES UNITY_GROUP launches)

# Only these files get instruction-set flags; dispatch.cpp chooses among them at run time.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  target_sources(kernels PRIVATE ${csrc}/isa/avx2.cpp ${csrc}/isa/avx512.cpp)
  set_property(SOURCE ${csrc}/isa/avx2.cpp PROPERTY COMPILE_OPTIONS ${avx2})
  # GCC 12 warns about the undefined registers in its own AVX-512 headers.
  set_property(SOURCE ${csrc}/isa/avx512.cpp PROPERTY COMPILE_OPTIONS
    ${avx2} -mavx512f -mavx512bw -mavx512vnni $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized$<SEMICOLON>-Wno-maybe-uninitialized>)

  find_path(SIMDE_FOLDER simde/x86/avx512/dpbusd.h)
  if(RAPIDMOE_DEVELOP AND SIMDE_FOLDER)
    target_sources(kernels PRIVATE tests/kernels/avx512_emulated.cpp)
    set_property(SOURCE tests/kernels/avx512_emulated.cpp PROPERTY COMPILE_OPTIONS ${avx2} -O1 -w -Wno-psabi -I${SIMDE_FOLDER})
    set_property(SOURCE ${csrc}/dispatch.cpp PROPERTY COMPILE_DEFINITIONS RAPIDMOE_EMULATE_AVX512)
  endif()
endif()
