#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <csignal>
#include <cstring>
#include <random>

#include "kernels/base/arithmetic.h"
#include "models/formats/descriptor.h"
#include "models/formats/gguf_writer.h"
#include "models/formats/output_file.h"
#include "models/formats/tensor_views.h"
#include "tests/models/formats/scratch_folder.h"
#include "tests/support/status_matchers.h"

namespace tandem {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

std::string Text(const std::string& text) { return BytesOf<uint64_t>(text.size()) + text; }

std::string Key(const std::string& name, uint32_t type, const std::string& value) {
  return Text(name) + BytesOf(type) + value;
}

std::string List(uint32_t type, uint64_t count, const std::string& items) {
  return BytesOf(type) + BytesOf(count) + items;
}

// A GGUF file put together byte by byte, without the writer.
struct RawGguf {
  uint32_t version = 3;
  size_t alignment = 32;
  std::vector<std::string> keys = {Key("general.architecture", 8, Text("qwen35"))};
  std::vector<std::string> records;
  std::string data;

  RawGguf& With(const std::string& name, uint32_t type, const std::string& value) {
    keys.push_back(Key(name, type, value));
    return *this;
  }

  // `sizes` lists the fastest dimension first.
  RawGguf& Add(const std::string& name, const std::vector<uint64_t>& sizes, int64_t floats,
               uint32_t type = 0) {
    data.resize(RoundUp(data.size(), alignment));
    records.push_back(Text(name) + BytesOf<uint32_t>(sizes.size()));
    for (const uint64_t size : sizes) records.back() += BytesOf(size);
    records.back() += BytesOf(type) + BytesOf<uint64_t>(data.size());
    data += CountingFloats(floats);
    return *this;
  }

  std::string Bytes() const {
    std::string bytes =
        "GGUF" + BytesOf(version) + BytesOf<uint64_t>(records.size()) + BytesOf<uint64_t>(keys.size());
    for (const std::string& key : keys) bytes += key;
    for (const std::string& record : records) bytes += record;
    bytes.resize(RoundUp(bytes.size(), alignment));
    return bytes + data;
  }
};

RawGguf EveryKindOfValue() {
  return RawGguf()
      .With("u8", 0, BytesOf<uint8_t>(200))
      .With("i8", 1, BytesOf<int8_t>(-3))
      .With("u16", 2, BytesOf<uint16_t>(60000))
      .With("i16", 3, BytesOf<int16_t>(-300))
      .With("u32", 4, BytesOf<uint32_t>(4000000000))
      .With("i32", 5, BytesOf<int32_t>(20))
      .With("f32", 6, BytesOf(0.5F))
      .With("bool", 7, BytesOf(true))
      .With("u64", 10, BytesOf(~uint64_t{0}))
      .With("i64", 11, BytesOf(-(int64_t{1} << 40)))
      .With("f64", 12, BytesOf(0.1))
      .With("texts", 9, List(8, 2, Text("a") + Text("")))
      .With("shorts", 9, List(3, 2, BytesOf<int16_t>(-1) + BytesOf<int16_t>(2)))
      .With("bools", 9, List(7, 1, BytesOf(true)))
      .With("nothing", 9, List(6, 0, ""))
      .Add("vector", {3}, 3)
      .Add("experts", {2, 1, 4, 1}, 8);
}

class GgufTest : public ScratchFolderTest {
 protected:
  absl::StatusOr<Checkpoint> Open(const RawGguf& file) { return OpenCheckpoint(Save("blob", file.Bytes())); }
  std::string Refusal(const std::string& bytes) { return ErrorOf(OpenCheckpoint(Save("blob", bytes))); }
  std::string Refusal(const RawGguf& file) { return Refusal(file.Bytes()); }
  int64_t FileCount() const { return std::distance(fs::directory_iterator(folder()), {}); }

  std::string SaveShard(const std::string& name, uint16_t index, const std::string& tensor,
                        int32_t total = 2) {
    RawGguf file;
    if (index > 0) file.keys.clear();
    file.With("split.no", 2, BytesOf(index)).With("split.count", 2, BytesOf<uint16_t>(2));
    return Save(name, file.With("split.tensors.count", 5, BytesOf(total)).Add(tensor, {2}, 2).Bytes());
  }
};

TEST_F(GgufTest, ReadsEveryKindOfValue) {
  ASSERT_OK_AND_ASSIGN(const Checkpoint model, Open(EveryKindOfValue()));
  const Metadata& keys = model.metadata;
  EXPECT_EQ(*keys.Int("u8"), 200);
  EXPECT_EQ(*keys.Int("i8"), -3);
  EXPECT_EQ(*keys.Int("u16"), 60000);
  EXPECT_EQ(*keys.Int("i16"), -300);
  EXPECT_EQ(*keys.Int("u32"), 4000000000);
  EXPECT_EQ(*keys.Int("i64"), -(int64_t{1} << 40));
  EXPECT_EQ(*keys.Float("f32"), 0.5);
  EXPECT_EQ(*keys.Float("f64"), 0.1);
  EXPECT_TRUE(*keys.Bool("bool"));
  EXPECT_THAT(**keys.Strings("texts"), ElementsAre("a", ""));
  EXPECT_THAT(**keys.Ints("shorts"), ElementsAre(-1, 2));
  EXPECT_EQ(model.Find("experts")->count, 4);
  EXPECT_THAT(WeightsOf(model, "experts"), ElementsAre(1, 2, 3, 4, 5, 6, 7, 8));
}

TEST_F(GgufTest, ReadsVersion2AndAnyLegalAlignmentAndWritesThemBack) {
  for (const uint32_t alignment : {1, 8, 24, 4096}) {
    RawGguf file;
    file.version = 2;
    file.alignment = alignment;
    file.With("general.alignment", 4, BytesOf(alignment)).Add("a", {3}, 3).Add("b", {2}, 2);
    ASSERT_OK_AND_ASSIGN(const Checkpoint model, Open(file));
    ASSERT_OK(WriteGguf(model, Path("blob")));  // Over its own source, which stays mapped.
    ASSERT_OK_AND_ASSIGN(const Checkpoint copy, OpenCheckpoint(Path("blob")));
    EXPECT_THAT(WeightsOf(model, "b"), ElementsAre(1, 2));
    EXPECT_THAT(WeightsOf(copy, "b"), ElementsAre(1, 2));
  }
}

TEST_F(GgufTest, OpensAllShardsFromAnyOneOrALinkToIt) {
  const std::string first = SaveShard("m-00001-of-00002.gguf", 0, "a");
  fs::create_symlink(SaveShard("hash", 1, "b"), Path("m-00002-of-00002.gguf"));
  fs::create_symlink("m-00002-of-00002.gguf", Path("latest"));
  for (const std::string& path : {first, Path("m-00002-of-00002.gguf"), Path("latest")}) {
    ASSERT_OK_AND_ASSIGN(const Checkpoint model, OpenCheckpoint(path));
    EXPECT_EQ(model.tensors.size(), 2);
    EXPECT_TRUE(model.metadata.Has("general.architecture"));
    EXPECT_FALSE(model.metadata.Has("split.count"));
  }
  EXPECT_THAT(ErrorOf(OpenCheckpoint(Path("hash"))), HasSubstr("one of 2 shards"));
}

TEST_F(GgufTest, NamesAMissingOrForeignShard) {
  const std::string first = SaveShard("m-00001-of-00002.gguf", 0, "a");
  EXPECT_THAT(ErrorOf(OpenCheckpoint(first)), HasSubstr("m-00002-of-00002.gguf is missing"));
  SaveShard("m-00002-of-00002.gguf", 0, "b");
  EXPECT_THAT(ErrorOf(OpenCheckpoint(first)), HasSubstr("is not shard 2 of 2"));
  SaveShard("m-00002-of-00002.gguf", 1, "a");
  EXPECT_THAT(ErrorOf(OpenCheckpoint(first)), HasSubstr("'a' appears twice"));
  EXPECT_THAT(ErrorOf(OpenCheckpoint(SaveShard("m-00001-of-00002.gguf", 0, "c", 3))),
              HasSubstr("different sets"));
}

TEST_F(GgufTest, PresentsFusedExpertsAsGateAndUp) {
  ASSERT_OK_AND_ASSIGN(const Checkpoint model,
                       Open(RawGguf().Add("blk.0.ffn_gate_up_exps.weight", {1, 4, 2}, 8)));
  EXPECT_EQ(model.tensors.size(), 2);
  EXPECT_THAT(WeightsOf(model, "blk.0.ffn_gate_exps.weight"), ElementsAre(1, 2, 5, 6));
  EXPECT_THAT(WeightsOf(model, "blk.0.ffn_up_exps.weight"), ElementsAre(3, 4, 7, 8));
}

TEST_F(GgufTest, RefusesAnUnsupportedTypeExceptInDraftLayers) {
  RawGguf file;
  file.With("qwen35.block_count", 4, BytesOf(2)).Add("blk.0.a", {2}, 2).Add("blk.1.a", {256}, 25, 16);
  EXPECT_THAT(Refusal(file), AllOf(HasSubstr("'blk.1.a' has type IQ2_XXS"), HasSubstr("Q8_0 file")));
  ASSERT_OK_AND_ASSIGN(const Checkpoint model, Open(file.With("qwen35.nextn_predict_layers", 4, BytesOf(1))));
  EXPECT_EQ(model.tensors.size(), 1);
  EXPECT_EQ(*model.metadata.Int("qwen35.block_count"), 1);
  EXPECT_FALSE(model.metadata.Has("qwen35.nextn_predict_layers"));
}

TEST_F(GgufTest, NamesNearMisses) {
  EXPECT_THAT(Refusal(""), HasSubstr("is empty"));
  EXPECT_THAT(Refusal("version https://git-lfs.github.com/spec/v1\n"), HasSubstr("Git LFS pointer"));
  EXPECT_THAT(Refusal("\xEF\xBB\xBF\n<!DOCTYPE html>"), HasSubstr("HTML page"));
  EXPECT_THAT(Refusal(std::string(999, '\0')), HasSubstr("preallocated"));
  EXPECT_THAT(Refusal("PK\3\4...."), HasSubstr("PyTorch"));
  EXPECT_THAT(Refusal("GGUF" + BytesOf(0x03000000)), HasSubstr("big-endian"));
  EXPECT_THAT(Refusal("GGUF" + BytesOf(1)), HasSubstr("version 1"));
  EXPECT_THAT(Refusal("some notes"), HasSubstr("not a GGUF file"));
  EXPECT_THAT(Refusal("\xFF\1\2"), HasSubstr("not a GGUF file;"));
  EXPECT_THAT(Refusal(RawGguf().With("general.type", 8, Text("mmproj"))), HasSubstr("mmproj"));
  EXPECT_THAT(Refusal(RawGguf().With("general.type", 8, Text("adapter"))), HasSubstr("LoRA"));
  EXPECT_THAT(ErrorOf(OpenCheckpoint(Path("absent"))), HasSubstr("no file or folder"));
  ASSERT_EQ(mkfifo(Path("pipe").c_str(), 0600), 0);
  EXPECT_THAT(ErrorOf(OpenCheckpoint(Path("pipe"))), HasSubstr("not a regular file"));
  EXPECT_THAT(ErrorOf(OpenCheckpoint(fs::path(Save("m.gguf", "")).parent_path())),
              HasSubstr("such as " + Path("m.gguf")));
}

TEST_F(GgufTest, NamesPiecesLinksToNothingAndACachesFolder) {
  for (const char* piece : {"m.gguf.part1of2", "m.gguf.part2of2"})
    EXPECT_THAT(ErrorOf(OpenCheckpoint(Save(piece, "GGUF"))),
                HasSubstr("cat '" + Path("m.gguf") + "'.part*"));
  fs::create_directories(Path("cache/snapshots/a"));
  EXPECT_THAT(ErrorOf(OpenCheckpoint(Path("cache"))), HasSubstr("folders in " + Path("cache/snapshots")));
  fs::create_symlink("../../blobs/1", Path("cache/snapshots/a/config.json"));
  EXPECT_THAT(ErrorOf(OpenCheckpoint(Path("cache/snapshots/a"))), HasSubstr("config.json is a link to"));
}

TEST_F(GgufTest, NoticesAnUnfinishedDownloadButNotWeightsThatAreZero) {
  const std::string whole =
      RawGguf().Add("a", {512, 4}, 2048).Add("a_norm.weight", {8}, 8).Add("b", {512, 8}, 4096).Bytes();
  const auto zeroed = [&](size_t from_end, size_t bytes) {
    return std::string(whole).replace(whole.size() - from_end, bytes, bytes, '\0');
  };
  EXPECT_THAT(Refusal(zeroed(17000, 1000)), HasSubstr("zeros in place of tensor 'a_norm.weight'"));
  EXPECT_THAT(Refusal(zeroed(9000, 9000)), HasSubstr("zeros in place of tensor 'b'"));
  EXPECT_EQ(Refusal(zeroed(8192, 8192)), "");      // Whole rows, as in a padded vocabulary.
  EXPECT_EQ(Refusal(zeroed(16384 + 32, 32)), "");  // The norm alone.
}

TEST_F(GgufTest, NoticesASmallHoleInALargeMatrixThroughTheFileSystem) {
  constexpr int64_t kCols = 1000;
  constexpr off_t kPage = 4096;
  const std::string whole = RawGguf().Add("a", {kCols, 8000}, kCols * 8000).Bytes();
  const Descriptor file(open(Save("blob", whole).c_str(), O_WRONLY));
  std::mt19937 random(5);
  for (int trial = 0; trial < 20; ++trial) {
    // Far shorter than the gap between two probes.
    const off_t start = kPage * static_cast<off_t>(100 + random() % 7000);
    if (fallocate(file.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, start, 2 * kPage) != 0 ||
        lseek(file.get(), 0, SEEK_HOLE) != start) {
      GTEST_SKIP() << "this file system does not show small holes";
    }
    EXPECT_THAT(ErrorOf(OpenCheckpoint(Path("blob"))), HasSubstr("zeros in place of tensor 'a'")) << start;
    ASSERT_EQ(pwrite(file.get(), &whole[start], 2 * kPage, start), 2 * kPage);
  }
  EXPECT_OK(OpenCheckpoint(Path("blob")));
}

TEST_F(GgufTest, RefusesImpossibleHeaders) {
  constexpr uint64_t kHuge = uint64_t{1} << 32;
  EXPECT_THAT(Refusal("GGUF" + BytesOf(3) + BytesOf(~uint64_t{0})), HasSubstr("above the limit"));
  EXPECT_THAT(Refusal(RawGguf().With("k", 9, List(10, uint64_t{1} << 61, ""))), HasSubstr("above the limit"));
  EXPECT_THAT(Refusal(RawGguf().With("k", 9, List(9, 0, ""))), HasSubstr("list of lists"));
  EXPECT_THAT(Refusal(RawGguf().With("k", 13, "")), HasSubstr("unknown type 13"));
  EXPECT_THAT(Refusal(RawGguf().With("", 0, "x")), HasSubstr("no name"));
  EXPECT_THAT(Refusal(RawGguf().With("k", 0, "x").With("k", 0, "x")), HasSubstr("twice"));
  EXPECT_THAT(Refusal(RawGguf().With("general.alignment", 4, BytesOf(0))), HasSubstr("alignment"));
  EXPECT_THAT(Refusal(RawGguf().With("general.alignment", 8, Text("32"))), HasSubstr("alignment"));
  EXPECT_THAT(Refusal(RawGguf().Add("t", {4, 0}, 0)), HasSubstr("dimension of 0"));
  EXPECT_THAT(Refusal(RawGguf().Add("t", {kHuge, kHuge}, 0)), HasSubstr("dimension of 4294967296"));
  EXPECT_THAT(Refusal(RawGguf().Add("t", {1, 1, 1, 1, 1}, 1)), HasSubstr("5 dimensions"));
  EXPECT_THAT(Refusal(RawGguf().Add("t", {48}, 48, 8)), HasSubstr("not whole Q8_0 blocks"));
  RawGguf wrapping = RawGguf().Add("t", {8}, 8);
  wrapping.records[0].replace(wrapping.records[0].size() - 8, 8, BytesOf(int64_t{-32}));
  EXPECT_THAT(Refusal(wrapping), HasSubstr("cut short"));
}

TEST_F(GgufTest, EveryCutIsNamed) {
  const std::string whole = EveryKindOfValue().Bytes();
  for (size_t size = 1; size < whole.size(); ++size) {
    ASSERT_THAT(Refusal(whole.substr(0, size)), HasSubstr("cut short")) << size;
  }
}

TEST_F(GgufTest, RandomDamageIsRefusedOrStaysInsideTheFile) {
  const std::string whole = EveryKindOfValue().Bytes();
  std::mt19937 random(3);
  int refused = 0;
  for (int trial = 0; trial < 1000; ++trial) {
    std::string bytes = whole;
    bytes[random() % bytes.size()] = static_cast<char>(random());
    const absl::StatusOr<Checkpoint> model = OpenCheckpoint(Save("blob", bytes));
    refused += model.ok() ? 0 : 1;
    if (!model.ok()) continue;
    for (const Tensor& tensor : model->tensors)
      ASSERT_LE(WeightsOf(*model, tensor.name).size(), bytes.size());
  }
  EXPECT_GT(refused, 100);
}

TEST_F(GgufTest, WriterKeepsASourcesTypesButGivesLlamaCppItsOwn) {
  const RawGguf source = EveryKindOfValue();
  ASSERT_OK_AND_ASSIGN(Checkpoint model,
                       Open(RawGguf(source).With("qwen35.block_count", 10, BytesOf<uint64_t>(2))));
  model.metadata.Set("qwen35.rope.freq_base", int64_t{100});
  model.metadata.Set("qwen35.rope.dimension_sections", std::vector<int64_t>{7});
  model.metadata.Set("u8", int64_t{256});
  ASSERT_OK(WriteGguf(model, Path("out")));
  const std::string written = Load("out");
  for (size_t i = 2; i < source.keys.size(); ++i) EXPECT_THAT(written, HasSubstr(source.keys[i])) << i;
  EXPECT_THAT(written, HasSubstr(Key("u8", 4, BytesOf(256))));
  EXPECT_THAT(written, HasSubstr(Key("qwen35.block_count", 4, BytesOf(2))));
  EXPECT_THAT(written, HasSubstr(Key("qwen35.rope.freq_base", 6, BytesOf(100.0F))));
  EXPECT_THAT(written, HasSubstr(Key("qwen35.rope.dimension_sections", 9, List(5, 1, BytesOf(7)))));
}

// Row i starts with the number i + 1. It takes several batches, and does not end on the alignment.
Checkpoint LargeModel() {
  const auto row = [](int64_t index, uint8_t* scratch) {
    std::memset(scratch, 1, 1001 * sizeof(float));
    const auto first = static_cast<float>(index + 1);
    std::memcpy(scratch, &first, sizeof(first));
    return scratch;
  };
  Checkpoint model;
  model.tensors = {{"large", DType::kF32, 3, 777, 1001, row}, VectorOf("last", {4, 5})};
  return model;
}

TEST_F(GgufTest, WriterKeepsRowsInOrderOnManyThreads) {
  uint64_t done = 0;
  const Progress progress = [&](std::string_view, uint64_t bytes, uint64_t) { done = bytes; };
  ASSERT_OK(WriteGguf(LargeModel(), Path("out"), {3, progress, {}}));
  ASSERT_OK_AND_ASSIGN(const Checkpoint copy, OpenCheckpoint(Path("out")));
  EXPECT_TRUE(WeightsOf(copy, "large") == WeightsOf(LargeModel(), "large"));
  EXPECT_THAT(WeightsOf(copy, "last"), ElementsAre(4, 5));
  EXPECT_EQ(done, fs::file_size(Path("out")));
}

TEST_F(GgufTest, AFailedWriteKeepsTheOldFileAndLeavesNoOther) {
  Save("out", "old");
  rlimit usual = {};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &usual), 0);
  const rlimit small = {1 << 20, usual.rlim_max};
  std::signal(SIGXFSZ, SIG_IGN);
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &small), 0);
  const absl::Status status = WriteGguf(LargeModel(), Path("out"));
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &usual), 0);

  EXPECT_THAT(ErrorOf(status), HasSubstr("free some space"));
  EXPECT_THAT(ErrorOf(OutputFile::Create(Path("out"), uint64_t{1} << 60)),
              HasSubstr("not enough disk space"));
  EXPECT_THAT(ErrorOf(WriteWholeFile(Path("absent/out"), "")), HasSubstr("check the path"));
  EXPECT_EQ(Load("out"), "old");
  EXPECT_EQ(FileCount(), 1);
}

TEST_F(GgufTest, WritesThroughLinksAndIntoPipes) {
  fs::create_symlink("target", Path("link"));
  ASSERT_OK(WriteWholeFile(Path("link"), "new"));
  EXPECT_TRUE(fs::is_symlink(Path("link")));
  EXPECT_EQ(Load("target"), "new");

  ASSERT_EQ(mkfifo(Path("pipe").c_str(), 0600), 0);
  const Descriptor reader(open(Path("pipe").c_str(), O_RDONLY | O_NONBLOCK));
  ASSERT_OK(WriteGguf(Checkpoint(), Path("pipe")));
  std::string start(4, ' ');
  EXPECT_EQ(read(reader.get(), start.data(), start.size()), 4);
  EXPECT_EQ(start, "GGUF");
  EXPECT_TRUE(fs::is_fifo(Path("pipe")));
}

}  // namespace
}  // namespace tandem
