#include "runtime/disk_cache.hpp"

#include <gtest/gtest.h>

#include <chrono>
#include <fstream>

#include "runtime/system.hpp"
#include "runtime/warnings.hpp"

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
  DiskCache(folder).store("key", bytes);
  EXPECT_EQ(DiskCache(folder).find("key"), bytes);
  EXPECT_EQ(DiskCache(folder).find("other"), std::nullopt);
  EXPECT_EQ(files().size(), 1);
  EXPECT_EQ(fs::status(folder).permissions(), fs::perms::owner_all);
}

TEST_F(DiskCacheTest, ADamagedEntryIsNotFoundAndCanBeReplaced) {
  const DiskCache cache(folder);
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
  const DiskCache cache(folder, 2500);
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

TEST_F(DiskCacheTest, TrustsNothingThatOthersCanWrite) {
  DiskCache(folder).store("key", "bytes");
  const fs::path entry = files().at(0);
  fs::permissions(entry, fs::perms::others_write, fs::perm_options::add);
  EXPECT_EQ(DiskCache(folder).find("key"), std::nullopt);
  fs::permissions(entry, fs::perms::others_write, fs::perm_options::remove);

  take_warnings();
  fs::permissions(folder, fs::perms::group_write, fs::perm_options::add);
  EXPECT_EQ(DiskCache(folder).find("key"), std::nullopt);
  DiskCache(folder).store("other", "bytes");
  EXPECT_EQ(files().size(), 1);
  const std::vector<std::string> warnings = take_warnings();
  ASSERT_EQ(warnings.size(), 1);
  EXPECT_NE(warnings[0].find("another user can write"), std::string::npos);
}

}  // namespace
}  // namespace postlude::runtime
