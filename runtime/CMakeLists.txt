remat_embed(report_page profile/page/report.html profile/page/report.css profile/page/charts.js profile/page/tables.js
            profile/page/report.js)
remat_add_layer(runtime
  SOURCES
    autograd/backward.cc autograd/graph.cc
    engine/candidates.cc engine/debts.cc engine/engine.cc engine/engine_debts.cc engine/engine_writes.cc
    engine/holders.cc engine/lineage.cc engine/lineage_ancestry.cc engine/patience.cc engine/residency.cc
    engine/runner.cc
    planning/annealer.cc planning/autopilot.cc planning/graph.cc planning/online_schedule.cc planning/packer.cc
    planning/plan_library.cc planning/planner.cc planning/player.cc planning/schedule.cc planning/step_recorder.cc
    profile/module_call.cc profile/profile_json.cc profile/profile_text.cc profile/profiler.cc profile/report.cc
    profile/row_table.cc profile/trace_events.cc
    trace/forecast.cc trace/replay.cc trace/sweep.cc trace/trace_reader.cc trace/trace_recorder.cc trace/trace_writer.cc
    atomic_file.cc context.cc device_info.cc device_lock.cc dims.cc dry_scope.cc dtype.cc executor.cc memory.cc modes.cc
    op_ledger.cc origin.cc phase.cc spec.cc stats.cc tensor.cc transfer.cc
  USES device
  LIBRARIES absl::cleanup absl::flat_hash_map absl::flat_hash_set absl::function_ref nlohmann_json::nlohmann_json)
target_include_directories(remat_runtime PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
