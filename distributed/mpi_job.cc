// Starts and ends a job. Beside its program, each rank has a thread that attends to the others:
//
// - Rank 0's answers proposals. The first one for a key stands, which is how ranks agree on a convolution's algorithm,
//   and on which of them reports a failure. A collective could do neither, since not every rank may come to ask.
// - Each watches the rank before it, and ends the job if that one has ended too early or hangs.
// - By calling MPI, it keeps the collectives that have been started moving while the program computes.
#include <remat/distributed/rank_watch.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <iostream>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

namespace remat::internal {
namespace {

using namespace std::chrono_literals;

enum Tag : uint8_t { kProposal, kAnswer, kProgress };

struct MpiJob {
  Membership members;
  bool has_started_mpi = false;
  MPI_Comm collectives = MPI_COMM_NULL;
  MPI_Comm messages = MPI_COMM_NULL;
  std::unique_ptr<RankWatch> watch;
  std::mutex proposals_mutex;
  std::map<std::string, std::string> proposals;  // on rank 0
  std::jthread attendant;
};

// Never destroyed: a program may call exit() while the thread runs.
MpiJob& mpi_job() {
  static auto* const job = new MpiJob;
  return *job;
}

struct Message {
  int sender;
  std::string text;
};

std::optional<Message> try_to_receive(Tag tag) {
  int has_come = 0;
  MPI_Message handle = MPI_MESSAGE_NULL;
  MPI_Status status;
  check_mpi(MPI_Improbe(MPI_ANY_SOURCE, tag, mpi_job().messages, &has_come, &handle, &status));
  if (has_come == 0) return std::nullopt;
  int bytes = 0;
  check_mpi(MPI_Get_count(&status, MPI_CHAR, &bytes));
  Message message{status.MPI_SOURCE, std::string(static_cast<size_t>(bytes), '\0')};
  check_mpi(MPI_Mrecv(message.text.data(), bytes, MPI_CHAR, &handle, MPI_STATUS_IGNORE));
  return message;
}

// It returns once the other rank has taken the message, so none is left over at the end.
void send_message(int to, Tag tag, const std::string& text) {
  check_mpi(MPI_Ssend(text.data(), static_cast<int>(text.size()), MPI_CHAR, to, tag, mpi_job().messages));
}

void attend(const std::stop_token& stop) try {
  MpiJob& job = mpi_job();
  for (; !stop.stop_requested(); std::this_thread::sleep_for(1ms)) {
    while (const std::optional<Message> proposal = try_to_receive(kProposal)) {
      const size_t end_of_key = proposal->text.find('\0');
      send_message(proposal->sender, kAnswer,
                   first_proposal(proposal->text.substr(0, end_of_key), proposal->text.substr(end_of_key + 1)));
    }
    if (const std::optional<std::string> cause = job.watch->look()) end_mpi_job(*cause, false);
  }
} catch (const std::exception& error) {
  end_mpi_job(error.what(), true);
}

MPI_Comm duplicate_of_world() {
  MPI_Comm communicator = MPI_COMM_NULL;
  check_mpi(MPI_Comm_dup(MPI_COMM_WORLD, &communicator));
  check_mpi(MPI_Comm_set_errhandler(communicator, MPI_ERRORS_RETURN));
  return communicator;
}

[[noreturn]] void report_and_abort(const std::string& message) {
  std::cout.flush();
  std::fputs(message.c_str(), stderr);  // a program may have silenced std::cerr on this rank
  MPI_Abort(MPI_COMM_WORLD, 1);
  std::_Exit(1);
}

}  // namespace

MPI_Comm collectives_communicator() { return mpi_job().collectives; }

void count_collective() { mpi_job().watch->count_collective(); }

Membership join_mpi_job(std::chrono::seconds timeout) {
  MpiJob& job = mpi_job();
  require(job.messages == MPI_COMM_NULL, "distributed::run() can be called only once");
  int is_started = 0;
  int level = 0;
  check_mpi(MPI_Initialized(&is_started));
  job.has_started_mpi = is_started == 0;
  check_mpi(job.has_started_mpi ? MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level)
                                : MPI_Query_thread(&level));
  require(level == MPI_THREAD_MULTIPLE, "remat needs MPI to be started with MPI_THREAD_MULTIPLE");
  job.collectives = duplicate_of_world();
  job.messages = duplicate_of_world();
  Membership& members = job.members;
  check_mpi(MPI_Comm_rank(job.messages, &members.rank));
  check_mpi(MPI_Comm_size(job.messages, &members.ranks));
  MPI_Comm machine = MPI_COMM_NULL;
  check_mpi(MPI_Comm_split_type(job.messages, MPI_COMM_TYPE_SHARED, members.rank, MPI_INFO_NULL, &machine));
  check_mpi(MPI_Comm_rank(machine, &members.local_rank));
  check_mpi(MPI_Comm_size(machine, &members.local_ranks));
  check_mpi(MPI_Comm_free(&machine));
  job.watch = std::make_unique<RankWatch>(job.messages, kProgress, members, timeout);
  job.attendant = std::jthread(attend);
  return members;
}

void leave_mpi_job() {
  MpiJob& job = mpi_job();
  job.watch->announce_end();
  check_mpi(MPI_Barrier(job.messages));
  job.attendant = {};
  if constexpr (kWithNccl) close_nccl();
  if (job.has_started_mpi) MPI_Finalize();
}

std::string name_of_mpi() {
  std::string text(MPI_MAX_LIBRARY_VERSION_STRING, '\0');
  int length = 0;
  check_mpi(MPI_Get_library_version(text.data(), &length));
  return text.substr(0, std::min(text.find_first_of(",\n"), text.find('\0')));
}

void end_mpi_job(const std::string& cause, bool has_lost_contact) {
  const Membership& members = mpi_job().members;
  const std::string message = concat("error: rank ", members.rank, " of ", members.ranks, ": ", cause, "\n");
  // Whoever reports ends this process too, long before. But rank 0 may never answer.
  std::thread last_resort([&message] {
    std::this_thread::sleep_for(20s);
    report_and_abort(message);
  });
  // The rank that is to blame, or the launcher, should come first.
  if (has_lost_contact) std::this_thread::sleep_for(8s);
  try {
    if (first_proposal("failure", message) != message) last_resort.join();
  } catch (const LostContact&) {
    last_resort.join();
  }
  report_and_abort(message);
}

std::string first_proposal(const std::string& key, const std::string& text) {
  MpiJob& job = mpi_job();
  const std::lock_guard lock(job.proposals_mutex);
  if (job.members.rank == 0) return job.proposals.try_emplace(key, text).first->second;
  send_message(0, kProposal, key + '\0' + text);
  for (;; std::this_thread::yield()) {
    if (std::optional<Message> answer = try_to_receive(kAnswer)) return std::move(answer->text);
  }
}

}  // namespace remat::internal
