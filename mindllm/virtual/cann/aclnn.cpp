// The aclnn operators. Two functions serve them all: only aclnn.py knows their signatures.
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <unordered_set>

#include "card.h"

namespace {
std::mutex handles_mutex;
auto &handles = *new std::unordered_set<const void *>;

struct Handle {
  Handle() { Lock{handles_mutex}, handles.insert(this); }
  virtual ~Handle() { Lock{handles_mutex}, handles.erase(this); }
  virtual string json() const = 0;
};

struct Constant : Handle {
  explicit Constant(string text) : text(std::move(text)) {}
  string json() const override { return text; }
  string text;
};

struct Tensor : Handle {
  string json() const override {
    return json_tensor(address, dtype, shape, field("strides", json_list(strides)) + field("offset", offset));
  }
  Dims shape, strides;
  int dtype;
  int64_t offset;
  void *address;
};

struct TensorList : Handle {
  ~TensorList() override {
    for (Tensor *tensor : tensors) delete tensor;
  }
  string json() const override { return json_list(tensors, [](Tensor *t) { return t ? t->json() : "null"; }); }
  std::vector<Tensor *> tensors;
};

struct Executor {
  std::vector<std::pair<const Handle *, string>> words;  // a handle, whose address may yet change, or a plain value
  std::vector<string> names;
  string reals;
  bool repeatable = false;
};

// A word that is no handle is a number, or points to a name such as "BSND". The kernel reads it, as it may be wild.
string json_word(uint64_t word, std::vector<string> &names) {
  char text[16] = {};
  iovec here{text, sizeof text - 1}, there{(void *)word, sizeof text - 1};
  bool readable = word >> 32 && process_vm_readv(getpid(), &here, 1, &there, 1, 0) > 0;
  bool is_name = readable && *text && std::all_of(text, text + strlen(text), isalpha);
  if (is_name) names.push_back(text);
  return "{\"word\":" + to_string((int64_t)word) + (is_name ? field("name", json_text(text)) : "") + "}";
}
}  // namespace

#define EIGHT(type, p) type p##0, type p##1, type p##2, type p##3, type p##4, type p##5, type p##6, type p##7
#define WORDS(type) EIGHT(type, a), EIGHT(type, b), EIGHT(type, c), EIGHT(type, d), EIGHT(type, e)

extern "C" {
// Every aclnnXxxGetWorkspaceSize. The calling convention keeps integers and pointers apart from floats, each in order.
// The arguments end with two pointers to zeroed variables on the caller's stack: the workspace's size and the executor.
int plan_operator(WORDS(uint64_t), EIGHT(double, real)) {
  const uint64_t words[] = {WORDS()}, frame = (uint64_t)__builtin_frame_address(0);
  const double reals[] = {EIGHT(, real)};
  auto is_result = [&](uint64_t word) { return word - frame < 1 << 16 && word % 8 == 0 && !*(uint64_t *)word; };
  auto executor = new Executor;
  Dims bits(std::size(reals));
  memcpy(bits.data(), reals, sizeof reals);
  executor->reals = json_list(bits);
  for (size_t i = 0; i + 1 < std::size(words); i++) {
    if (is_result(words[i]) && is_result(words[i + 1])) return *(Executor **)words[i + 1] = executor, 0;
    bool is_handle = (Lock{handles_mutex}, handles.count((void *)words[i]));
    if (is_handle) executor->words.push_back({(Handle *)words[i], ""});
    else executor->words.push_back({nullptr, json_word(words[i], executor->names)});
  }
  return delete executor, fail("an operator has more arguments than the card can read");
}

// Every aclnnXxx.
int launch_operator(const char *name, Executor *executor, Stream *stream) {
  string words = json_list(executor->words, [](auto &word) { return word.first ? word.first->json() : word.second; });
  string fields = field("words", words) + field("reals", executor->reals);
  for (const string &text : executor->names) fields += group_fields(text);
  launch(stream, name, fields);
  if (!executor->repeatable) delete executor;
  return 0;
}

Handle *aclCreateTensor(const int64_t *shape, uint64_t rank, int dtype, const int64_t *strides, int64_t offset, int,
                        const int64_t *, uint64_t, void *address) {
  auto tensor = new Tensor;
  tensor->shape.assign(shape, shape + rank), tensor->strides.assign(strides, strides + rank);
  tensor->dtype = dtype, tensor->offset = offset, tensor->address = address;
  return tensor;
}
Handle *aclCreateTensorList(Tensor **tensors, uint64_t count) {
  auto list = new TensorList;
  list->tensors.assign(tensors, tensors + count);
  return list;
}
Handle *aclCreateScalar(void *value, int dtype) {
  int64_t bits = 0;
  memcpy(&bits, value, size_of(dtype));
  return new Constant("{\"bits\":" + to_string(bits) + field("dtype", dtype) + "}");
}
Handle *aclCreateIntArray(const int64_t *values, uint64_t count) {
  return new Constant(json_list(Dims(values, values + count)));
}
Handle *aclCreateBoolArray(const bool *values, uint64_t count) {
  return new Constant(json_list(Dims(values, values + count)));
}
int aclDestroyTensor(Handle *handle) { return delete handle, 0; }
int aclDestroyTensorList(Handle *handle) { return delete handle, 0; }
int aclDestroyScalar(Handle *handle) { return delete handle, 0; }
int aclDestroyIntArray(Handle *handle) { return delete handle, 0; }
int aclDestroyBoolArray(Handle *handle) { return delete handle, 0; }
size_t aclDataTypeSize(int dtype) { return size_of(dtype); }

// MindSpore calls these around an operator whose plan it does not keep, such as flash attention over packed samples.
int InitHugeMemThreadLocal() { return 0; }
void UnInitHugeMemThreadLocal() {}
void ReleaseHugeMem() {}

int aclSetAclOpExecutorRepeatable(Executor *executor) { return executor->repeatable = true, 0; }
int aclDestroyAclOpExecutor(Executor *executor) { return delete executor, 0; }
int aclSetTensorAddr(Executor *, size_t, Tensor *tensor, void *address) {
  if (tensor) tensor->address = address;
  return 0;
}
int aclSetDynamicTensorAddr(Executor *executor, size_t, size_t index, TensorList *list, void *address) {
  return aclSetTensorAddr(executor, index, list->tensors[index], address);
}
int aclGetViewShape(const Tensor *tensor, int64_t **shape, uint64_t *rank) {
  *shape = new int64_t[*rank = tensor->shape.size()];
  return std::copy(tensor->shape.begin(), tensor->shape.end(), *shape), 0;
}
}
