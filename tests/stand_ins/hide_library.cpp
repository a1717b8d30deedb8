// Preloaded, this makes a machine seem to lack every library whose name has HIDDEN_LIBRARY in it. With ONLY_NVRTC_IN,
// it also seems to lack every NVRTC outside that folder.

#include <dlfcn.h>
#include <link.h>

#include <cstdlib>
#include <cstring>

extern "C" void* dlopen(const char* name, int flags) {
  const auto open = reinterpret_cast<decltype(&dlopen)>(dlsym(RTLD_NEXT, "dlopen"));
  const auto fail = [&] { return open("/dev/null/absent", flags); };
  if (name == nullptr) return open(name, flags);
  if (std::strstr(name, std::getenv("HIDDEN_LIBRARY")) != nullptr) return fail();
  void* const library = open(name, flags);
  const char* const folder = std::getenv("ONLY_NVRTC_IN");
  if (library == nullptr || folder == nullptr || std::strstr(name, "libnvrtc") == nullptr) return library;
  link_map* loaded = nullptr;
  dlinfo(library, RTLD_DI_LINKMAP, &loaded);
  if (std::strstr(loaded->l_name, folder) != nullptr) return library;
  dlclose(library);
  return fail();
}
