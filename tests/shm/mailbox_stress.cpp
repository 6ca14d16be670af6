// Two GPU workers, each with a thread that stages weights, against two CPU workers with a pool each. Requests have
// seeded sizes and pauses, and every answer is checked. With a second argument, an answer is read before it is awaited.
#include <cstdio>
#include <cstring>
#include <random>

#include "kernels/cpu/csrc/pool.hpp"
#include "shm/mailbox.hpp"

using namespace rapidmoe;

constexpr int kRounds = 1500, kSlices = 2;
constexpr MailboxShape kShape{5, 1, 1, 24, kSlices, 64};

std::atomic<int> wrong{0};
std::atomic<bool> stopping{false};
bool hasty = false;

void dawdle(std::mt19937& rng) {
  if (rng() % 16 == 0) std::this_thread::sleep_for(std::chrono::microseconds(rng() % 200));
}

WaitPolicy any_wait_policy(std::mt19937& rng) {
  return rng() % 2 ? WaitPolicy::for_core(false) : WaitPolicy::sleep_at_once();
}

void compute(Mailbox& box, unsigned seed) {
  std::mt19937 rng(seed);
  for (int round = 0; round < kRounds; ++round) {
    const int rows = 1 + rng() % kShape.rows;
    for (Tray* tray : {&box.missing, &box.refining}) {
      for (int i = 0; i < rows * kShape.hidden; ++i) tray->inputs[i] = rng() % 1000;
      *tray->request = {round, 0, rows, 0, 0, 0};
      tray->post();
      dawdle(rng);
    }
    for (Tray* tray : {&box.refining, &box.missing}) {
      if (hasty) wrong += tray->outputs[0] < 0;
      tray->await_answer(any_wait_policy(rng));
      for (int slice = 0; slice < kSlices; ++slice)
        for (int i = 0; i < rows * kShape.hidden; ++i)
          wrong += tray->outputs_of(slice)[i] != tray->inputs[i] * (slice + 2) + round;
    }
  }
  wrong += box.refining.busy_ns() != kRounds;
}

void fetch(Mailbox& box, unsigned seed) {
  std::mt19937 rng(seed);
  for (int round = 0; round < kRounds; ++round) {
    Tray& tray = box.staging[rng() % 2];
    *tray.request = {round, 1, 0, 0, 0, 0};
    tray.post();
    dawdle(rng);
    tray.await_answer(any_wait_policy(rng));
    for (int slice = 0; slice < kSlices; ++slice) wrong += tray.staged[slice] != uint8_t(round + slice);
  }
}

void serve(std::vector<Mailbox>& boxes, Signal& doorbell, int slice, unsigned seed) {
  std::mt19937 rng(seed);
  Pool pool(3, false);
  while (!stopping) {
    const uint32_t seen = doorbell.load();
    for (Mailbox& box : boxes)
      for (Tray* tray : {&box.staging[0], &box.staging[1], &box.refining, &box.missing}) {
        if (!tray->pending(slice)) continue;
        tray->take(slice);
        const Request request = *tray->request;
        if (tray->shape.staging_bytes) tray->staged[slice] = request.layer + slice;
        pool.run(request.rows * tray->shape.hidden,
                 [&](int64_t i, int) { tray->outputs_of(slice)[i] = tray->inputs[i] * (slice + 2) + request.layer; });
        dawdle(rng);
        tray->answer(slice, false, 1);
      }
    // A lost wake-up would end this wait by its timeout.
    wrong += !doorbell.wait([&](uint32_t rings) { return rings != seen || stopping; }, any_wait_policy(rng), 20);
  }
}

int main(int count, char** arguments) {
  const unsigned seed = 100 * std::atoi(arguments[1]);
  hasty = count > 2;
  Signal doorbells[kSlices];
  Buffer<std::byte> regions[2];
  std::vector<Mailbox> boxes;
  for (auto& region : regions)
    boxes.emplace_back(kShape, region.reserve(Mailbox::bytes(kShape)), std::vector{&doorbells[0], &doorbells[1]});

  std::vector<std::jthread> servers, clients;
  for (int n = 0; n < 2; ++n) {
    servers.emplace_back([&, n] { serve(boxes, doorbells[n], n, seed + n); });
    clients.emplace_back([&, n] { compute(boxes[n], seed + 10 + n); });
    clients.emplace_back([&, n] { fetch(boxes[n], seed + 20 + n); });
  }
  clients.clear();
  stopping = true;
  for (Signal& doorbell : doorbells) doorbell.add(1);
  servers.clear();
  std::printf("%d wrong\n", wrong.load());
}
