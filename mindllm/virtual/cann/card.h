// What the stand-ins for CANN's libraries share: the card's memory, its streams, its trace and its line to server.py.
#pragma once
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

using std::string;
using std::to_string;
using Dims = std::vector<int64_t>;
using Lock = std::unique_lock<std::mutex>;

// CANN's error codes.
constexpr int kBadDevice = 107001, kNoMemory = 207001, kQueueEmpty = 207013, kFault = 507011;

string setting(const char *name, const char *otherwise = "");

// The first bytes of the card's memory. card.py reads them.
struct Registers {
  int32_t rank;
  std::atomic<int32_t> waiting_threads;  // of the host, for the card
  int32_t saturates;
};
Registers &registers();

struct HostWait {
  HostWait() { ++registers().waiting_threads; }
  ~HostWait() { --registers().waiting_threads; }
};

// Work runs in order on a thread of the stream's own, while the host goes on.
class Stream {
 public:
  Stream();
  void push(std::function<void()> work);
  int wait();
  bool idle();
  string ask(const string &request);  // from pushed work: has the server do it, and gives its answer
  const int id;

 private:
  void run();
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> work_;
  int socket_;
};

Stream *or_default(Stream *stream);
std::vector<Stream *> all_streams();
int launch(Stream *stream, const string &call, const string &fields);  // traces the call, and queues it for the server
string group_fields(const string &alias);  // for one more call in the group that a kernel names, if it names one
void note_launch();
void trace(const string &call, const string &fields = "");

int fail(const string &message);  // Every later synchronisation fails too, as after a kernel's fault.
int status();
const char *fault();

void *reserve(size_t bytes);            // addresses alone
int take(void *owner, size_t bytes);    // of the card's capacity
int give_back(void *owner);
size_t capacity();
size_t taken();
bool on_card(const void *address);
bool is_computed(size_t bytes);  // A run that only counts leaves large buffers untouched.
size_t size_of(int dtype);

string json_text(const string &text);
string json_tensor(const void *address, int dtype, const Dims &shape, const string &more = "");

template <class Items, class Show>
string json_list(const Items &items, Show show) {
  string text;
  for (const auto &item : items) text += (text.empty() ? "" : ",") + show(item);
  return "[" + text + "]";
}
inline string json_list(const Dims &dims) { return json_list(dims, [](int64_t n) { return to_string(n); }); }
inline string field(const string &name, const string &json) { return ",\"" + name + "\":" + json; }
inline string field(const string &name, int64_t number) { return field(name, to_string(number)); }
