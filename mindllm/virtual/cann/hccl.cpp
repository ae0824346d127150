// HCCL. A collective is one more piece of work on its stream, which hccl.py does once every member has reached it.
#include <unistd.h>

#include <cstring>
#include <map>

#include "card.h"

namespace {
constexpr int kHcclMemory = 3, kHcclInternal = 4, kHcclUnsupported = 5;  // HCCL's own error codes

struct Communicator {
  string name;
  uint32_t size, rank;
  std::mutex mutex;
  std::map<string, int64_t> calls;  // Calls pair off in the order of their launches, whatever their streams.
};

std::mutex aliases_mutex;
auto &aliases = *new std::map<string, Communicator *>;

string json_buffer(const void *address, uint64_t count, int dtype) {
  static const int as_acl[] = {2, 6, 3, 1, 0, 9, 10, 4, 7, 8, 11, 27};
  return json_tensor(address, dtype < (int)std::size(as_acl) ? as_acl[dtype] : -1, {(int64_t)count});
}

string fields_of(Communicator *group, const string &route) {
  Lock lock(group->mutex);
  string timeouts = field("connect_timeout", json_text(setting("HCCL_CONNECT_TIMEOUT", "120"))) +
                    field("exec_timeout", json_text(setting("HCCL_EXEC_TIMEOUT", "1836")));
  return field("group", json_text(group->name)) + field("size", group->size) + field("rank", group->rank) + timeouts +
         field("turn", json_text(route + "#" + to_string(group->calls[route]++)));
}

// `detail` is the reduction, the root or the peer.
int communicate(const char *call, Communicator *group, Stream *stream, const string &sent, const string &received,
                int detail = 0, const string &route = "", const string &more = "") {
  size_t buffers = 2 * (std::stoul(setting("HCCL_BUFFSIZE", "200")) << 20);  // for each group that is used
  if (Lock lock(group->mutex); !group->calls["used"]++ && take(group, buffers))
    return fail("no memory is left for HCCL's buffers, " + to_string(buffers >> 20) + " MiB a group"), kHcclMemory;
  string operands = field("sent", sent) + field("received", received) + field("detail", detail);
  return launch(stream, call, fields_of(group, route) + operands + more);
}

string route(uint32_t from, uint32_t to) { return to_string(from) + ">" + to_string(to); }

// It waits for every member, as HCCL does: once it returns, MindSpore's rank 0 withdraws the name that the others seek.
int join(const string &name, uint32_t size, uint32_t rank, Communicator **made, const string &more = "") {
  Communicator *group = *made = new Communicator{name, size, rank};
  string fields = fields_of(group, "") + more;
  trace("HcclCommInit", fields);
  Stream *stream = new Stream;
  stream->push([=] { group->size = atoi(stream->ask("{\"call\":\"HcclCommInit\"" + fields + "}\n").c_str()); });
  return stream->wait() ? kHcclInternal : 0;
}
}  // namespace

string group_fields(const string &alias) {
  Lock lock(aliases_mutex);
  return aliases.count(alias) ? fields_of(aliases[alias], "") : "";
}

extern "C" {
int HcclGetRootInfo(char *info) {
  static std::atomic<int> made;
  return sprintf(info, "%d-%d", getpid(), made++), 0;
}
int HcclCommInitRootInfo(uint32_t size, const char *info, uint32_t rank, Communicator **group) {
  return join(info, size, rank, group);
}
int HcclCommInitRootInfoConfig(uint32_t size, const char *info, uint32_t rank, void *, Communicator **group) {
  return join(info, size, rank, group);
}
int HcclCommInitClusterInfo(const char *table, uint32_t rank, Communicator **group) {
  char path[4096] = {};
  int device = atoi(setting("DEVICE_ID", "0").c_str());
  string more = field("table", json_text(realpath(table, path) ?: table)) + field("device", device);
  return join("table-" + setting("MS_SCHED_PORT"), 0, rank, group, more);
}
int HcclCommInitClusterInfoConfig(const char *table, uint32_t rank, void *, Communicator **group) {
  return HcclCommInitClusterInfo(table, rank, group);
}
int HcclCreateSubCommConfig(Communicator **world, uint32_t size, uint32_t *ranks, uint64_t id, uint32_t rank, void *,
                            Communicator **group) {
  return join((*world)->name + "/" + to_string(id) + json_list(Dims(ranks, ranks + size)), size, rank, group);
}
int HcclCommDestroy(Communicator *group) { return give_back(group); }
// Of a few letters, as only such a name is told from a number among a kernel's arguments.
int HcclGetCommName(Communicator *group, char *name) {
  Lock lock(aliases_mutex);
  string alias = "group";
  for (char digit : to_string(aliases.size())) alias += digit - '0' + 'A';
  return aliases[strcpy(name, alias.c_str())] = group, 0;
}
int HcclGetRankId(Communicator *group, uint32_t *rank) { return *rank = group->rank, 0; }
int HcclGetRankSize(Communicator *group, uint32_t *size) { return *size = group->size, 0; }
int HcclGetCommAsyncError(Communicator *, int *error) { return *error = 0, 0; }
int HcclSetConfig() { return 0; }  // MindSpore looks it up, though none of its headers lists it.
uint32_t HcclGetCommConfigCapability() { return 32; }
const char *HcclGetErrorString() { return fault(); }

int HcclAllReduce(void *from, void *to, uint64_t count, int dtype, int op, Communicator *g, Stream *stream) {
  return communicate(__func__, g, stream, json_buffer(from, count, dtype), json_buffer(to, count, dtype), op);
}
int HcclAllGather(void *from, void *to, uint64_t count, int dtype, Communicator *g, Stream *stream) {
  return communicate(__func__, g, stream, json_buffer(from, count, dtype), json_buffer(to, count * g->size, dtype));
}
int HcclReduceScatter(void *from, void *to, uint64_t count, int dtype, int op, Communicator *g, Stream *stream) {
  return communicate(__func__, g, stream, json_buffer(from, count * g->size, dtype), json_buffer(to, count, dtype), op);
}
int HcclAlltoAll(void *from, uint64_t each, int dtype, void *to, uint64_t, int, Communicator *g, Stream *stream) {
  uint64_t count = each * g->size;
  return communicate(__func__, g, stream, json_buffer(from, count, dtype), json_buffer(to, count, dtype));
}
int HcclAlltoAllV(void *from, const uint64_t *leaving, const uint64_t *from_starts, int dtype, void *to,
                  const uint64_t *arriving, const uint64_t *to_starts, int, Communicator *g, Stream *stream) {
  uint64_t sent = 0, received = 0;
  for (uint32_t peer = 0; peer < g->size; sent += leaving[peer], received += arriving[peer], peer++)
    if (from_starts[peer] != sent || to_starts[peer] != received)
      return fail("it has no HcclAlltoAllV of parts that do not follow one another"), kHcclUnsupported;
  string parts = json_list(Dims(leaving, leaving + g->size)) + "," + json_list(Dims(arriving, arriving + g->size));
  return communicate(__func__, g, stream, json_buffer(from, sent, dtype), json_buffer(to, received, dtype), 0, "",
                     field("parts", "[" + parts + "]"));
}
int HcclBroadcast(void *data, uint64_t count, int dtype, uint32_t root, Communicator *g, Stream *stream) {
  return communicate(__func__, g, stream, json_buffer(data, count, dtype), json_buffer(data, count, dtype), root);
}
int HcclBarrier(Communicator *g, Stream *stream) { return communicate(__func__, g, stream, "null", "null"); }
int HcclSend(void *from, uint64_t count, int dtype, uint32_t peer, Communicator *g, Stream *stream) {
  return communicate(__func__, g, stream, json_buffer(from, count, dtype), "null", peer, route(g->rank, peer));
}
int HcclRecv(void *to, uint64_t count, int dtype, uint32_t peer, Communicator *g, Stream *stream) {
  return communicate(__func__, g, stream, "null", json_buffer(to, count, dtype), peer, route(peer, g->rank));
}
}
