#include "compile/disk_cache.hpp"

#include <gtest/gtest.h>
#include <sys/resource.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <fstream>
#include <iostream>

#include "support/system.hpp"
#include "support/warnings.hpp"

namespace postlude::runtime {
namespace {

namespace fs = std::filesystem;

struct DiskCacheTest : testing::Test {
  TemporaryFolder scratch{fs::temp_directory_path()};
  fs::path folder = scratch / "nested" / "cache";

  std::vector<fs::path> files() const { return {fs::directory_iterator(folder), fs::directory_iterator()}; }
};

TEST_F(DiskCacheTest, FindsWhatAnotherInstanceStored) {
  const std::string bytes("a\0b\n", 4);
  compile::DiskCache(folder).store("key", bytes);
  EXPECT_EQ(compile::DiskCache(folder).find("key"), bytes);
  EXPECT_EQ(compile::DiskCache(folder).find("other"), std::nullopt);
  EXPECT_EQ(files().size(), 1);
  EXPECT_EQ(fs::status(folder).permissions(), fs::perms::owner_all);
}

TEST_F(DiskCacheTest, ADamagedEntryIsNotFoundAndCanBeReplaced) {
  const compile::DiskCache cache(folder);
  cache.store("key", "bytes");
  const fs::path entry = files().at(0);
  const std::string whole = read_file(entry).value();
  for (std::size_t i = 0; i < whole.size(); ++i) {
    std::string flipped = whole;
    flipped[i] ^= 1;
    for (const std::string& damaged : {flipped, whole.substr(0, i)}) {
      std::ofstream(entry, std::ios::binary) << damaged;
      EXPECT_EQ(cache.find("key"), std::nullopt) << "at byte " << i;
    }
  }
  cache.store("key", "bytes");
  EXPECT_EQ(cache.find("key"), "bytes");
}

TEST_F(DiskCacheTest, EvictsTheLeastRecentlyUsedAndOnlyItsOwn) {
  const compile::DiskCache cache(folder, 2500);
  const std::string bytes(1000, 'x');
  std::ofstream(folder / "notes.txt") << bytes << bytes << bytes;
  cache.store("used", bytes);
  cache.store("idle", bytes);
  for (const fs::path& file : files()) fs::last_write_time(file, fs::last_write_time(file) - std::chrono::hours(1));
  EXPECT_EQ(cache.find("used"), bytes);
  cache.store("new", bytes);
  EXPECT_EQ(cache.find("idle"), std::nullopt);
  EXPECT_EQ(cache.find("used"), bytes);
  EXPECT_EQ(cache.find("new"), bytes);
  EXPECT_TRUE(fs::exists(folder / "notes.txt"));
}

TEST_F(DiskCacheTest, StaysWithinItsCapacityThoughMostStoresDoNotLookThroughIt) {
  constexpr std::uintmax_t kCapacity = 200'000;
  const compile::DiskCache cache(folder, kCapacity);
  for (int i = 0; i < 300; ++i) {
    cache.store(std::to_string(i), std::string(1000, 'x'));
    std::uintmax_t total = 0;
    for (const fs::path& file : files()) total += fs::file_size(file);
    ASSERT_LE(total, kCapacity);
  }
  EXPECT_GT(files().size(), 150);
}

// The write that passes this size raises SIGXFSZ, or fails if that is ignored.
void limit_file_size() {
  const rlimit none{0, 0};
  const rlimit size{2000, 2000};
  ::setrlimit(RLIMIT_CORE, &none);
  ::setrlimit(RLIMIT_FSIZE, &size);
}

// Ends a death test's child.
[[noreturn]] void exit_with_warnings(bool passed) {
  for (const std::string& warning : take_warnings()) std::cerr << warning << "\n";
  std::_Exit(passed ? 0 : 1);
}

TEST_F(DiskCacheTest, AWriterThatIsKilledLeavesTheOldEntryAndItsLitterGoesInADay) {
  const compile::DiskCache cache(folder, 256);  // so small that each store looks through it
  cache.store("key", "old");
  EXPECT_EXIT((limit_file_size(), cache.store("key", std::string(5000, 'x'))), testing::KilledBySignal(SIGXFSZ), "");
  EXPECT_EQ(cache.find("key"), "old");
  cache.store("key", "new");
  EXPECT_EQ(files().size(), 2);  // it might belong to a writer that is alive
  fs::create_directory(folder / "postlude-source");
  for (const fs::path& file : files()) fs::last_write_time(file, fs::last_write_time(file) - std::chrono::days(2));
  cache.store("key", "newer");
  EXPECT_EQ(files().size(), 2);
  EXPECT_TRUE(fs::exists(folder / "postlude-source"));
  EXPECT_EQ(cache.find("key"), "newer");
}

TEST_F(DiskCacheTest, AFullFolderWarnsAndKeepsWhatItHas) {
  const compile::DiskCache cache(folder);
  cache.store("key", "old");
  const auto overflow = [&] {
    std::signal(SIGXFSZ, SIG_IGN);
    limit_file_size();
    cache.store("key", std::string(5000, 'x'));
    exit_with_warnings(true);
  };
  EXPECT_EXIT(overflow(), testing::ExitedWithCode(0), "cannot write to");
  EXPECT_EQ(cache.find("key"), "old");
  EXPECT_EQ(files().size(), 1);
}

TEST_F(DiskCacheTest, AnUnwritableFolderIsStillReadAndKernelsAreBuiltElsewhere) {
  const auto as_a_plain_user = [&] {
    constexpr uid_t kNobody = 65534;
    // Permissions do not bind root.
    if (::geteuid() == 0 && (::chown(scratch.path().c_str(), kNobody, kNobody) != 0 || ::setuid(kNobody) != 0))
      exit_with_warnings(false);
    compile::DiskCache(folder).store("key", "bytes");
    fs::permissions(folder, fs::perms::owner_write, fs::perm_options::remove);
    const compile::DiskCache cache(folder);
    cache.store("other", "bytes");
    const bool passed = cache.find("key") == "bytes" && !cache.find("other") && cache.working_folder() != folder;
    fs::permissions(folder, fs::perms::owner_all);
    exit_with_warnings(passed);
  };
  EXPECT_EXIT(as_a_plain_user(), testing::ExitedWithCode(0), "cannot write to");
}

TEST_F(DiskCacheTest, AFolderThatIsPutInItsPlaceIsNotRead) {
  const compile::DiskCache cache(folder);
  cache.store("key", "ours");
  fs::rename(folder, scratch / "moved");
  compile::DiskCache(folder).store("key", "theirs");
  EXPECT_EQ(cache.find("key"), "ours");
}

TEST_F(DiskCacheTest, TrustsNothingThatOthersCanWrite) {
  compile::DiskCache(folder).store("key", "bytes");
  const fs::path entry = files().at(0);
  fs::permissions(entry, fs::perms::others_write, fs::perm_options::add);
  EXPECT_EQ(compile::DiskCache(folder).find("key"), std::nullopt);
  fs::permissions(entry, fs::perms::others_write, fs::perm_options::remove);

  take_warnings();
  fs::permissions(folder, fs::perms::group_write, fs::perm_options::add);
  EXPECT_EQ(compile::DiskCache(folder).find("key"), std::nullopt);
  compile::DiskCache(folder).store("other", "bytes");
  EXPECT_EQ(files().size(), 1);
  const std::vector<std::string> warnings = take_warnings();
  ASSERT_EQ(warnings.size(), 1);
  EXPECT_NE(warnings[0].find("another user can write"), std::string::npos);
}

}  // namespace
}  // namespace postlude::runtime
