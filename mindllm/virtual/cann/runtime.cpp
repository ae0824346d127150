// AscendCL's runtime: devices, memory, streams and events. Each function names only the arguments that it reads.
#include <cstring>
#include <map>
#include <memory>

#include "card.h"

namespace {
std::atomic<int> device, events_made;
std::mutex pinned_mutex;
auto &pinned = *new std::map<const void *, size_t>;

uint32_t card_count() { return std::stoul(setting("MINDLLM_VIRTUAL_CARDS")); }

bool is_pageable(const void *address) {
  if (on_card(address)) return false;
  Lock lock(pinned_mutex);
  auto after = pinned.upper_bound(address);
  return after == pinned.begin() || (--after, address >= (const char *)after->first + after->second);
}

void copy(void *to, const void *from, size_t bytes) {
  if (is_computed(bytes)) memmove(to, from, bytes);
}

string copy_fields(const void *to, const void *from, size_t bytes) {
  return field("way", json_text(string(on_card(from) ? "D" : "H") + (on_card(to) ? "2D" : "2H"))) + field("bytes", bytes);
}

// One recording of an event. A wait holds on to the recording that was the latest when it was queued.
struct Recording {
  std::mutex mutex;
  std::condition_variable changed;
  std::atomic<bool> reached{false};
  void reach() {
    Lock lock(mutex);
    reached = true;
    changed.notify_all();
  }
  void wait() {
    Lock lock(mutex);
    changed.wait(lock, [&] { return reached.load(); });
  }
};

struct Event {
  std::shared_ptr<Recording> latest;
  int id;
};

struct Reports {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<void()>> callbacks;
} &reports = *new Reports;
}  // namespace

extern "C" {
// MindSpore maps memory on demand where it finds a recent driver's files. Here the setting has to ask for that.
int aclInit() {
  string settings = setting("MS_ALLOC_CONF");
  if (!setting("MINDLLM_VIRTUAL_FIRST_GENERATION").empty() || settings.find("enable_vmm") != string::npos) return 0;
  return setenv("MS_ALLOC_CONF", ("enable_vmm:True" + (settings.empty() ? "" : "," + settings)).c_str(), 1);
}

int drvGetDevNum(uint32_t *count) { return *count = card_count(), 0; }
const char *aclrtGetSocName() { return getenv("MINDLLM_VIRTUAL_SOC"); }
const char *aclGetRecentErrMsg() { return fault(); }
int aclrtGetDeviceCount(uint32_t *count) { return drvGetDevNum(count); }
int aclrtSetDevice(uint32_t id) {
  if (id < card_count()) return device = id, 0;
  return fail("there is no card " + to_string(id) + "; give `mindllm virtual` more --cards"), kBadDevice;
}
int aclrtGetDevice(int *id) { return *id = device, 0; }
int aclrtCreateContext(void **context) { return *context = &device, 0; }
int aclrtGetCurrentContext(void **context) { return *context = &device, 0; }
int aclrtGetRunMode(int *mode) { return *mode = 1 /* on the host */, 0; }
int aclrtSetDeviceSatMode(int mode) { return registers().saturates = mode == 0, 0; }

int aclrtGetMemInfo(int, size_t *free, size_t *total) { return *total = capacity(), *free = capacity() - taken(), 0; }
int aclrtMalloc(void **address, size_t bytes) {
  trace("aclrtMalloc", field("bytes", bytes));
  return take(*address = reserve(bytes), bytes);
}
int aclrtMallocAlign32(void **address, size_t bytes) { return aclrtMalloc(address, bytes); }
int aclrtFree(void *address) { return give_back(address); }
int aclrtReserveMemAddress(void **address, size_t bytes) { return (*address = reserve(bytes)) ? 0 : kNoMemory; }
int aclrtMallocPhysical(void **handle, size_t bytes) { return take(*handle = new char, bytes); }
int aclrtFreePhysical(char *handle) { return give_back(handle), delete handle, 0; }
void *aclrtAllocatorCreateDesc() { return &device; }  // anything but null
int aclrtMallocHost(void **address, size_t bytes) {
  *address = aligned_alloc(64, (bytes / 64 + 1) * 64);
  Lock lock(pinned_mutex);
  return pinned[*address] = bytes, 0;
}
int aclrtFreeHost(void *address) {
  Lock lock(pinned_mutex);
  return pinned.erase(address), free(address), 0;
}

int aclrtMemcpy(void *to, size_t, const void *from, size_t bytes) {
  trace("aclrtMemcpy", copy_fields(to, from, bytes));
  return copy(to, from, bytes), status();
}
int aclrtMemcpyAsync(void *to, size_t, const void *from, size_t bytes, int, Stream *given) {
  Stream *stream = or_default(given);
  bool waits = is_pageable(to) || is_pageable(from);  // CANN's manual: such a copy is done when the call returns
  trace("aclrtMemcpyAsync", field("stream", stream->id) + copy_fields(to, from, bytes) + field("waits", waits));
  stream->push([=] { copy(to, from, bytes); });
  return waits ? stream->wait() : 0;
}
int aclrtMemset(void *to, size_t, int value, size_t bytes) {
  if (is_computed(bytes)) memset(to, value, bytes);
  return 0;
}
int aclrtMemsetAsync(void *to, size_t room, int value, size_t bytes, Stream *stream) {
  trace("aclrtMemsetAsync", field("stream", or_default(stream)->id) + field("bytes", bytes));
  return or_default(stream)->push([=] { aclrtMemset(to, room, value, bytes); }), 0;
}

int aclrtCreateStream(Stream **stream) { return *stream = new Stream, 0; }
int aclrtCreateStreamWithConfig(Stream **stream) { return aclrtCreateStream(stream); }
int aclrtStreamQuery(Stream *stream, int *busy) { return *busy = !or_default(stream)->idle(), 0; }
int aclrtSynchronizeStream(Stream *stream) {
  trace("aclrtSynchronizeStream", field("stream", or_default(stream)->id));
  return or_default(stream)->wait();
}
int aclrtSynchronizeStreamWithTimeout(Stream *stream) { return aclrtSynchronizeStream(stream); }
int aclrtSynchronizeDevice() {
  trace("aclrtSynchronizeDevice");
  for (Stream *stream : all_streams()) stream->wait();
  return status();
}
int aclrtSynchronizeDeviceWithTimeout() { return aclrtSynchronizeDevice(); }

// A callback runs on the host thread that asks for reports. It may need the GIL, so a stream waits only if told to.
int aclrtLaunchCallback(void (*callback)(void *), void *data, int blocks, Stream *stream) {
  or_default(stream)->push([=] {
    auto done = std::make_shared<Recording>();
    Lock lock(reports.mutex);
    reports.callbacks.push_back([=] { callback(data), done->reach(); });
    reports.changed.notify_all();
    lock.unlock();
    if (blocks) done->wait();
  });
  return 0;
}
// It never times out. MindSpore does not join the threads that call it, and after a timeout they read static objects,
// which crashes a process whose exit has destroyed those.
int aclrtProcessReport() {
  Lock lock(reports.mutex);
  reports.changed.wait(lock, [] { return !reports.callbacks.empty(); });
  auto callback = std::move(reports.callbacks.front());
  reports.callbacks.pop_front();
  lock.unlock();
  return callback(), 0;
}

int aclrtCreateEvent(Event **event) { return *event = new Event{nullptr, events_made++}, 0; }
int aclrtCreateEventWithFlag(Event **event) { return aclrtCreateEvent(event); }
int aclrtCreateEventExWithFlag(Event **event) { return aclrtCreateEvent(event); }
int aclrtDestroyEvent(Event *event) { return delete event, 0; }
int aclrtRecordEvent(Event *event, Stream *stream) {
  trace("aclrtRecordEvent", field("stream", or_default(stream)->id) + field("event", event->id));
  or_default(stream)->push([recording = event->latest = std::make_shared<Recording>()] { recording->reach(); });
  return 0;
}
int aclrtStreamWaitEvent(Stream *stream, Event *event) {
  trace("aclrtStreamWaitEvent", field("stream", or_default(stream)->id) + field("event", event->id));
  if (event->latest) or_default(stream)->push([recording = event->latest] { recording->wait(); });
  return 0;
}
int aclrtSynchronizeEvent(Event *event) {
  trace("aclrtSynchronizeEvent", field("event", event->id));
  HostWait waiting;
  if (auto recording = event->latest) recording->wait();
  return status();
}
int aclrtQueryEventStatus(Event *event, int *done) { return *done = !event->latest || event->latest->reached, 0; }
int aclrtEventElapsedTime(float *milliseconds) { return *milliseconds = 0, 0; }
}
