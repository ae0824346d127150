// For a rank that runs without its peers: answers what MindSpore would ask of them through its store.
#include <cstdlib>
#include <string>
#include <vector>

namespace mindspore::distributed::cluster::topology {
struct TcpNodeBase {
  std::vector<std::string> GetHostNames(const std::string &role);
  std::string GetMetadata(const std::string &key, unsigned timeout);
};

// Each host is like this one, and full.
std::vector<std::string> TcpNodeBase::GetHostNames(const std::string &) {
  std::vector<std::string> names(atoi(getenv("RANK_SIZE")));
  size_t cards = atoi(getenv("MINDLLM_VIRTUAL_CARDS"));
  for (size_t rank = 0; rank < names.size(); rank++) names[rank] = std::to_string(rank / cards);
  return names;
}

// The id that a group's first rank would have published.
std::string TcpNodeBase::GetMetadata(const std::string &key, unsigned) { return key + '\0'; }
}  // namespace mindspore::distributed::cluster::topology
