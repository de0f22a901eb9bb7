cmake_minimum_required(VERSION 3.18)
project(hloserve LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER OR WIN32)
  message(WARNING "No C++ compiler was found: hloserve will run on plain XLA, without its CPU kernels.")
  return()
endif()
enable_language(CXX)

find_package(Python REQUIRED COMPONENTS Interpreter)
find_package(Threads REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Fused multiply-adds are written out, so that every group size rounds the same way.
add_compile_options(-ffp-contract=off -fno-math-errno)

# The inner loops, compiled once for each instruction set. They do not depend on XLA.
set(NATIVE model/kernels/native)
add_library(tiles OBJECT ${NATIVE}/isa.cc ${NATIVE}/isa_portable.cc)

# Adds a recent instruction set if the compiler takes its flags and the assembler its instruction.
include(CheckCXXSourceCompiles)
function(add_recent_set name flags instruction)
  string(TOUPPER HLOSERVE_WITH_${name} is_known)
  string(REPLACE ";" " " CMAKE_REQUIRED_FLAGS "${flags}")
  check_cxx_source_compiles("int main() { asm volatile(\"${instruction}\"); }" ${is_known})
  if(${is_known})
    target_compile_definitions(tiles PRIVATE ${is_known})
    target_sources(tiles PRIVATE ${NATIVE}/isa_${name}.cc)
    set_source_files_properties(${NATIVE}/isa_${name}.cc PROPERTIES COMPILE_OPTIONS "${flags}")
  endif()
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  target_compile_definitions(tiles PRIVATE HLOSERVE_X86)
  target_sources(tiles PRIVATE ${NATIVE}/isa_avx2.cc ${NATIVE}/isa_avx512.cc ${NATIVE}/isa_avx512_vnni.cc)
  set_source_files_properties(${NATIVE}/isa_avx2.cc PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set(AVX512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c -mprfchw)
  set_source_files_properties(${NATIVE}/isa_avx512.cc PROPERTIES COMPILE_OPTIONS "${AVX512}")
  set_source_files_properties(${NATIVE}/isa_avx512_vnni.cc PROPERTIES COMPILE_OPTIONS "${AVX512};-mavx512vnni")
  # The prefetch for writing. To the few processors that lack it, it is no operation.
  set_source_files_properties(${NATIVE}/in_groups.cc PROPERTIES COMPILE_OPTIONS -mprfchw)
  add_recent_set(avx_vnni "-mavx2;-mfma;-mf16c;-mavxvnni" "{vex} vpdpbusd %ymm0, %ymm0, %ymm0")
  add_recent_set(avx512_bf16 "${AVX512};-mavx512vnni;-mavx512bf16" "vdpbf16ps %zmm0, %zmm0, %zmm0")
  add_recent_set(amx "${AVX512};-mavx512vnni;-mamx-tile;-mamx-int8;-mamx-bf16" "tilerelease")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_compile_definitions(tiles PRIVATE HLOSERVE_ARM)
  target_sources(tiles PRIVATE ${NATIVE}/isa_neon.cc)
  set_source_files_properties(${NATIVE}/isa_neon.cc PROPERTIES COMPILE_OPTIONS "-march=armv8.2-a+dotprod")
  add_recent_set(neon_i8mm "-march=armv8.2-a+dotprod+i8mm" "smmla v0.4s, v0.16b, v0.16b")
  add_recent_set(neon_bf16 "-march=armv8.2-a+dotprod+i8mm+bf16" "bfdot v0.4s, v0.8h, v0.8h")
endif()

set(DRIVERS arguments attention command_buffer convolutions experts flash in_groups in_place linear numa products recurrence threads winograd)
list(TRANSFORM DRIVERS REPLACE "(.+)" "${NATIVE}/\\1.cc")
add_library(hloserve_kernels MODULE ${DRIVERS})
set_target_properties(hloserve_kernels PROPERTIES SUFFIX .so)
target_include_directories(hloserve_kernels SYSTEM PRIVATE "${JAXLIB_DIR}/include")
target_link_libraries(hloserve_kernels PRIVATE tiles Threads::Threads)
install(TARGETS hloserve_kernels DESTINATION hloserve/model/kernels)

if(HLOSERVE_TILE_RUNNER)  # For the tests that run under emulation.
  add_executable(run_tiles tests/model/kernels/run_tiles.cc)
  target_include_directories(run_tiles PRIVATE ${NATIVE})
  target_link_libraries(run_tiles PRIVATE tiles -static)
endif()
