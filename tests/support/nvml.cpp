// Stands in for the driver's library, under the official bindings: three 384-bit cards on buses 0x1a, 0x1b and 0x1c,
// and a fourth that is lost.
#include <cstdint>
#include <cstdio>
#include <cstdlib>

struct Pci {
  char legacy_id[16];
  unsigned domain, bus, device, device_id, subsystem_id;
  char id[32];
};

struct Memory {
  uint64_t total, free, used;
};

extern "C" {
int nvmlInitWithFlags(unsigned) { return 0; }
int nvmlSystemGetDriverVersion(char* version, unsigned size) {
  return snprintf(version, size, "%s", getenv("DRIVER_VERSION") ?: "580.1"), 0;
}
int nvmlSystemGetCudaDriverVersion_v2(int* version) { return *version = atoi(getenv("DRIVER_CUDA") ?: "13000"), 0; }
int nvmlShutdown() { return 0; }
int nvmlDeviceGetCount_v2(unsigned* count) { return *count = 4, 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, intptr_t* card) { return *card = index + 1, index == 3 ? 15 : 0; }
int nvmlDeviceGetUUID(intptr_t card, char* uuid, unsigned size) {
  return snprintf(uuid, size, "GPU-a%d-0", int(card)), 0;
}
int nvmlDeviceGetPciInfo_v3(intptr_t card, Pci* pci) { return *pci = {"", 0, unsigned(0x19 + card), 0, 0, 0, ""}, 0; }
int nvmlDeviceGetMemoryInfo(intptr_t card, Memory* memory) {
  return *memory = {24ull << 30, uint64_t(card) << 33, 0}, 0;
}
int nvmlDeviceGetCudaComputeCapability(intptr_t card, int* major, int* minor) {
  return *major = card == 1 && getenv("FIRST_CARD_IS_OLD") ? 7 : 8, *minor = 5, 0;
}
int nvmlDeviceGetMaxClockInfo(intptr_t, unsigned, unsigned* megahertz) { return *megahertz = 10500, 0; }
int nvmlDeviceGetMemoryBusWidth(intptr_t, unsigned* bits) { return *bits = 384, 0; }
}
