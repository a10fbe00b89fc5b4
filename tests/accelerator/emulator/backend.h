// A c10d backend with NCCL's timing. Ranks meet through the store, and no data travels:
// each output is filled from the rank's own input.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include <iostream>
#include <list>
#include <map>
#include <set>

#include "device.h"

namespace emulated {

using Tensors = std::vector<at::Tensor>;
using StorePtr = c10::intrusive_ptr<c10d::Store>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// One side of a rendezvous. It ends once every awaited key holds the same signature.
struct Meeting {
  std::string own, signature;
  std::vector<std::string> awaited;
};

inline void meet(const StorePtr& store, const std::vector<Meeting>& meetings) {
  bool agreed = true;
  try {
    for (auto& meeting : meetings) store->set(meeting.own, meeting.signature);
    for (auto& meeting : meetings)
      for (auto& key : meeting.awaited) {
        while (!store->check({key})) std::this_thread::sleep_for(std::chrono::milliseconds(1));
        agreed &= store->get_to_str(key) == meeting.signature;
      }
  } catch (const std::exception&) {
    agreed = false;
  }
  while (!agreed) std::this_thread::sleep_for(std::chrono::hours(1));  // a mismatch is silent
}

[[gnu::noinline]] inline void ncclCommInitRank(const StorePtr& store, const Meeting& meeting) {
  meet(store, {meeting});
}

struct Work final : c10d::Work {
  Work(Event end, int stream, const Tensors& outputs, bool blocks_host)
      : end(end), blocks_host(blocks_host) {
    future =
        c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{kDevice});
    c10::StreamGuard guard(stream_of(stream));
    future->markCompleted(outputs);  // at enqueue, as under NCCL
  }
  bool isCompleted() override { return end->reached; }
  bool wait(std::chrono::milliseconds) override {
    streams[current_stream].wait_for(end);
    if (blocks_host) cudaStreamSynchronize(current_stream);
    return true;
  }
  Tensors result() override { return future->value().toTensorVector(); }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future; }

  Event end;
  bool blocks_host;
  c10::intrusive_ptr<c10::ivalue::Future> future;
};

// As torch's: an exception on its thread ends the process with SIGABRT.
struct Watchdog {
  struct Watched {
    Event end;
    Clock::time_point issued;
    std::string name;
  };
  std::mutex mutex;
  std::list<Watched> watched;

  void run(int rank, std::chrono::milliseconds timeout) {
    pthread_setname_np(pthread_self(), "pt_nccl_watchdg");
    for (;; std::this_thread::sleep_for(std::chrono::milliseconds(100))) {
      std::lock_guard lock(mutex);
      watched.remove_if([](auto& work) { return work.end->reached.load(); });
      if (watched.empty()) continue;
      auto& oldest = watched.front();
      auto ran =
          std::chrono::duration_cast<std::chrono::milliseconds>(Clock::now() - oldest.issued);
      if (!faulted && ran < timeout) continue;
      auto cause = faulted ? "CUDA error: an illegal memory access was encountered"
                           : c10::str("[Rank ", rank,
                                      "] Watchdog caught collective operation timeout: WorkNCCL(",
                                      oldest.name, ", Timeout(ms)=", timeout.count(), ") ran for ",
                                      ran.count(), " milliseconds before timing out.");
      C10_THROW_ERROR(
          DistBackendError,
          c10::str("[Rank ", rank,
                   "] Process group watchdog thread terminated with exception: ", cause));
    }
  }
};

class Backend final : public c10d::Backend {
 public:
  Backend(StorePtr store, int rank, int size, std::chrono::milliseconds timeout)
      : c10d::Backend(rank, size), store_(store->clone()) {
    std::thread([watchdog = watchdog_, rank, timeout] { watchdog->run(rank, timeout); }).detach();
  }
  const std::string getBackendName() const override { return "emulated"; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return issued_; }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return collective("ALLREDUCE", tensors[0], tensors, options.asyncOp);
  }
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return collective("REDUCE", tensors[0], tensors, options.asyncOp);
  }
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return collective("BROADCAST", tensors[0], tensors, options.asyncOp);
  }
  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override {
    for (auto& output : outputs[0]) fill(output, inputs[0]);
    return collective("ALLGATHER", inputs[0], outputs[0], options.asyncOp);
  }
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override {
    fill(output, input);
    return collective("_ALLGATHER_BASE", input, {output}, options.asyncOp);
  }
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    fill(output, input);
    return collective("_REDUCE_SCATTER_BASE", input, {output}, options.asyncOp);
  }
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>&,
                        std::vector<int64_t>&, const c10d::AllToAllOptions& options) override {
    fill(output, input);
    return collective("ALLTOALL_BASE", {}, {output}, options.asyncOp);
  }
  WorkPtr barrier(const c10d::BarrierOptions&) override {
    return collective("BARRIER", {}, {}, true);
  }

  WorkPtr send(Tensors& tensors, int peer, int) override { return message(tensors, peer, true); }
  WorkPtr recv(Tensors& tensors, int peer, int) override { return message(tensors, peer, false); }

  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override { batch_.emplace(); }
  WorkPtr endCoalescing() override {
    auto batch = *std::exchange(batch_, std::nullopt);
    return enqueue("COALESCED", batch, connect(kEverybody), {});
  }

 private:
  static constexpr int kEverybody = -1;

  static void fill(const at::Tensor& output, const at::Tensor& input) {
    Inside inside;
    if (!output.numel() || !input.numel()) return;
    auto own = on_cpu(input).flatten().repeat(output.numel() / input.numel() + 1);
    on_cpu(output).copy_(own.narrow(0, 0, output.numel()).view(output.sizes()));
  }

  Meeting among_all(const std::string& topic, const std::string& signature) {
    Meeting meeting{c10::str(topic, "/", rank_), signature, {}};
    for (int rank = 0; rank < size_; ++rank) meeting.awaited.push_back(c10::str(topic, "/", rank));
    return meeting;
  }

  // The first use of a communicator blocks the host, and no watchdog covers that.
  int connect(int peer) {
    if (!streams_.count(peer)) {
      Meeting pair{
          c10::str("connect/", rank_, ">", peer), "", {c10::str("connect/", peer, ">", rank_)}};
      ncclCommInitRank(store_, peer == kEverybody ? among_all("connect", "") : pair);
      streams_[peer] = new_stream();
    }
    return streams_[peer];
  }

  WorkPtr collective(const std::string& op, const at::Tensor& input, const Tensors& outputs,
                     bool async) {
    int stream = connect(kEverybody);
    auto meeting =
        among_all(c10::str(++issued_), c10::str(op, input.defined() ? input.nbytes() : 0));
    auto work = enqueue(op, {meeting}, async ? stream : current_stream, outputs);
    return async ? work : nullptr;
  }

  // Tags are ignored, and a send ends only once its receive has begun.
  WorkPtr message(const Tensors& tensors, int peer, bool sends) {
    auto topic = sends ? c10::str(rank_, ">", peer) : c10::str(peer, ">", rank_);
    topic += c10::str("#", ++messages_[topic], "/");
    Meeting meeting{c10::str(topic, rank_), c10::str(tensors[0].nbytes()), {c10::str(topic, peer)}};
    if (!batch_) return enqueue(sends ? "SEND" : "RECV", {meeting}, connect(peer), tensors);
    batch_->push_back(meeting);
    return nullptr;
  }

  WorkPtr enqueue(const std::string& op, std::vector<Meeting> meetings, int stream,
                  const Tensors& outputs) {
    if (stream != current_stream) streams[stream].wait_for(streams[current_stream].mark());
    cudaLaunchKernel([store = store_, meetings] { meet(store, meetings); }, stream);
    auto end = streams[stream].mark();
    {
      std::lock_guard lock(watchdog_->mutex);
      watchdog_->watched.push_back(
          {end, Clock::now(), c10::str("SeqNum=", issued_, ", OpType=", op)});
    }
    return c10::make_intrusive<Work>(end, stream, outputs, op == "BARRIER");
  }

  StorePtr store_;
  std::shared_ptr<Watchdog> watchdog_ = std::make_shared<Watchdog>();
  uint64_t issued_ = 0;
  std::map<int, int> streams_;
  std::map<std::string, int> messages_;
  std::optional<std::vector<Meeting>> batch_;
};

}  // namespace emulated
