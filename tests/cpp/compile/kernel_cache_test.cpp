#include "compile/kernel_cache.hpp"

#include <gtest/gtest.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <thread>

#include "support/system.hpp"

namespace postlude::compile {
namespace {

class KernelCacheTest : public testing::Test {
 protected:
  KernelCacheTest() { ::setenv(kVariable, scratch_.path().c_str(), 1); }
  ~KernelCacheTest() override { ::setenv(kVariable, outer_.c_str(), 1); }

  // `loaded` counts the copies that are loaded at the moment.
  CompileJob job(const std::string& name, const std::shared_ptr<int>& loaded, bool may_unload = true) const {
    const auto load = [=](const std::string&) {
      ++*loaded;
      return LoadedFunction{loaded.get(), may_unload ? std::function<void()>([=] { --*loaded; }) : nullptr};
    };
    return {scratch_ / name, [] { return "binary"; }, load};
  }

 private:
  static constexpr const char* kVariable = "POSTLUDE_CACHE_DIR";

  std::string outer_ = environment(kVariable);
  TemporaryFolder scratch_{std::filesystem::temp_directory_path()};
};

TEST_F(KernelCacheTest, UnloadsWhatHasLongBeenIdle) {
  const auto held = std::make_shared<int>();
  const auto dropped = std::make_shared<int>();
  const auto lasting = std::make_shared<int>();
  const auto others = std::make_shared<int>();
  const auto functions = obtain({job("held", held)});
  obtain({job("dropped", dropped), job("lasting", lasting, false)});
  for (int i = 0; i < kMostIdleFunctions + 10; ++i) obtain({job(std::to_string(i), others)});
  EXPECT_EQ(*others, kMostIdleFunctions + 1);
  EXPECT_EQ(*dropped, 0);
  obtain({job("held", held), job("dropped", dropped), job("lasting", lasting, false)});
  EXPECT_EQ(*held, 1);
  EXPECT_EQ(*dropped, 1);
  EXPECT_EQ(*lasting, 1);
}

TEST_F(KernelCacheTest, BuildsEqualJobsOnceAndDifferentOnesTogether) {
  if (std::thread::hardware_concurrency() < 2) GTEST_SKIP() << "needs two processors";
  std::atomic<int> started = 0;
  const auto wait_for_the_other = [&] {
    ++started;
    for (int i = 0; i < 2000 && started < 2; ++i) std::this_thread::sleep_for(std::chrono::milliseconds(10));
    EXPECT_EQ(started, 2);
    return "binary";
  };
  std::vector<CompileJob> jobs(std::thread::hardware_concurrency() + 1, job("first", std::make_shared<int>()));
  jobs.back() = job("second", std::make_shared<int>());
  for (CompileJob& each : jobs) each.compile = wait_for_the_other;
  const auto functions = obtain(jobs);
  EXPECT_EQ(started, 2);
  EXPECT_EQ(functions[0], functions[1]);
  EXPECT_NE(functions[0], functions.back());
}

}  // namespace
}  // namespace postlude::compile
