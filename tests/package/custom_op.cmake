# Installs the build in BUILD, then builds and runs a copy of examples/custom_op against it, outside the checkout.
execute_process(COMMAND mktemp -d OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

function(run)
  execute_process(COMMAND ${ARGN} RESULT_VARIABLE status)
  if(NOT status EQUAL 0)
    file(REMOVE_RECURSE ${folder})
    message(FATAL_ERROR "failed: ${ARGN}")
  endif()
endfunction()

file(COPY ${CMAKE_CURRENT_LIST_DIR}/../../examples/custom_op DESTINATION ${folder})
run(${CMAKE_COMMAND} --install ${BUILD} --prefix ${folder}/installed)
file(RENAME ${folder}/installed ${folder}/moved)
run(${CMAKE_COMMAND} -S ${folder}/custom_op -B ${folder}/build -DCMAKE_PREFIX_PATH=${folder}/moved)
run(${CMAKE_COMMAND} --build ${folder}/build)
run(${folder}/build/softplus)
file(REMOVE_RECURSE ${folder})
