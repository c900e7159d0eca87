# These know nothing of tensors or devices.
remat_add_layer(engine FOLDER engine USES allocator base
  SOURCES candidates.cc engine.cc engine_deferred.cc engine_pending.cc engine_retained.cc engine_writes.cc evictor.cc
          host_share.cc host_tier.cc lineage.cc lineage_ancestry.cc pending_writes.cc placer.cc prefetcher.cc
          residency.cc retained_inputs.cc runner.cc shortage.cc thrash_guard.cc use_history.cc use_order.cc)
remat_add_layer(parts FOLDER parts USES engine
  SOURCES program.cc rehearsal.cc split.cc splitter.cc view.cc)
remat_add_layer(planning FOLDER planning USES engine
  SOURCES annealer.cc autopilot.cc dataflow.cc layout.cc offloads.cc online_schedule.cc packer.cc plan_library.cc
          planner.cc player.cc policy.cc schedule.cc step_recorder.cc)
if(REMAT_SANITIZE MATCHES address AND CMAKE_BUILD_TYPE STREQUAL "None")
  # With nothing inlined, the search for plans takes about twice as long under the sanitizer.
  target_compile_options(remat_layer_planning PRIVATE -O1)
endif()
remat_add_layer(account FOLDER account USES engine
  SOURCES labels.cc labels_shortage.cc op_ledger.cc origin.cc stats.cc summary.cc)
remat_add_layer(trace FOLDER trace USES account parts planning
  SOURCES forecast.cc replay.cc replayed_parts.cc sweep.cc trace_file.cc trace_reader.cc trace_recorder.cc trace_writer.cc)
remat_add_layer(inspect FOLDER inspect USES trace
  SOURCES forecast_profile.cc phase_report.cc profile_json.cc profile_text.cc profiler.cc report.cc row_table.cc
          trace_events.cc)
remat_embed(report_page inspect/page/report.html inspect/page/report.css inspect/page/charts.js inspect/page/tables.js
            inspect/page/report.js)
target_include_directories(remat_layer_inspect PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
remat_add_library(engine HEADER traces.h LAYERS ${engine_layers})

# These know of no op.
remat_add_layer(spec FOLDER spec USES base
  SOURCES dims.cc dtype.cc spec.cc)
remat_add_layer(fusion FOLDER fusion USES account parts spec
  SOURCES chain.cc chain_builder.cc fused_part.cc fuser.cc projection.cc sweep.cc)
remat_add_layer(codegen FOLDER codegen USES device fusion
  SOURCES kernel_plan.cc kernel_store.cc source.cc
  CUDA_SOURCES codegen/compiler.cc codegen/cuda_chain.cc)
remat_embed(codegen_headers spec/half_floats.h spec/elements.h codegen/philox.h codegen/functions.h
            codegen/nvrtc_standard.h codegen/nvrtc_support.h)
target_include_directories(remat_layer_codegen PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
remat_add_layer(driver FOLDER driver USES device fusion planning
  SOURCES aliased_memory.cc driver.cc)
remat_add_layer(tensor FOLDER tensor USES driver
  SOURCES context.cc device_info.cc device_lock.cc dry_scope.cc executor.cc fusion.cc memory.cc modes.cc
          parts/in_parts.cc parts/program_task.cc parts/same_bits.cc parts/split_op.cc tensor.cc transfer.cc)
remat_add_layer(recording FOLDER recording USES inspect tensor
  SOURCES dry_run.cc module_call.cc phase.cc recording.cc recordings.cc)
remat_add_layer(autograd FOLDER autograd USES recording
  SOURCES backward.cc node.cc order.cc)
