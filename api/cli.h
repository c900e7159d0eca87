// What a command-line program around remat needs: flags, errors, budgets and output files. It links with remat::cli.
#pragma once

#include <remat/cli/budget_flag.h>
#include <remat/cli/command_line.h>
#include <remat/cli/output_paths.h>
