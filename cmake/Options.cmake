# The compiler flags that all of the project shares.
add_library(remat_options INTERFACE)
# Contraction into fused multiply-adds could differ between a loop's vector body and its tail.
set(host_flags -Wall -Wextra -ffp-contract=off -fno-math-errno -fwrapv)
if(OpenMP_CXX_FOUND)
  list(APPEND host_flags ${OpenMP_CXX_FLAGS})
else()
  list(APPEND host_flags -Wno-unknown-pragmas)
endif()
if(REMAT_WERROR)
  list(APPEND host_flags -Werror)
  target_compile_options(remat_options INTERFACE "$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings>")
endif()
list(JOIN host_flags "," flags_for_nvcc)
target_compile_options(remat_options INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:${host_flags}>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=${flags_for_nvcc}>")
target_compile_definitions(remat_options INTERFACE REMAT_WITH_CUDA=$<BOOL:${REMAT_WITH_CUDA}>)
if(REMAT_SANITIZE)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=${REMAT_SANITIZE};-fno-sanitize-recover=all>")
  add_link_options(-fsanitize=${REMAT_SANITIZE})
endif()
