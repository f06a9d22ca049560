#include "models/text/tokenizer.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/base/status.h"
#include "models/quoted.h"
#include "models/text/byte_bpe.h"
#include "models/text/normalizer.h"
#include "models/text/sentence_piece.h"
#include "models/text/special_tokens.h"
#include "models/text/utf8.h"
#include "models/text/vocabulary.h"

namespace tandem {
namespace {

constexpr size_t kMaxTextBytes = size_t{256} << 20;

// One id is not enough: a model's files often name one of these as EOS while the model ends with another.
constexpr std::string_view kEndSpellings[] = {
    "<|im_end|>",      "<|endoftext|>",    "<|eot_id|>",   "<|eom_id|>", "<|fim_pad|>",
    "<|end_of_text|>", "<|repo_name|>",    "<|file_sep|>", "<eos>",      "<end_of_turn>",
    "<turn|>",         "<|tool_response>", "<|return|>",   "<|call|>",   "<|eot|>"};

bool IsEndSpelling(std::string_view spelling) {
  return std::find(std::begin(kEndSpellings), std::end(kEndSpellings), spelling) != std::end(kEndSpellings);
}

absl::Status Damaged(const std::string& fault) {
  return absl::DataLossError(absl::StrCat(fault, "; download or convert the model again"));
}

absl::StatusOr<Vocabulary> ReadVocabulary(const Metadata& metadata) {
  ASSIGN_OR_RETURN(const std::vector<std::string>* spellings, metadata.Strings("tokenizer.ggml.tokens"));
  Vocabulary vocabulary{*spellings, std::vector<TokenType>(spellings->size(), TokenType::kNormal)};
  if (metadata.Has("tokenizer.ggml.token_type")) {
    ASSIGN_OR_RETURN(const std::vector<int64_t>* types, metadata.Ints("tokenizer.ggml.token_type"));
    if (types->size() != spellings->size()) {
      return Damaged(
          absl::StrCat("the model has ", spellings->size(), " tokens but ", types->size(), " token types"));
    }
    for (Token token = 0; token < vocabulary.size(); ++token) {
      const int64_t type = (*types)[token];
      if (type < 0 || type > 6) return Damaged(absl::StrCat("token ", token, " has the unknown type ", type));
      vocabulary.types[token] = type == 0 ? TokenType::kUnused : static_cast<TokenType>(type);
    }
  }
  // Some files mistype these, and a message must not be able to spell the end of its own turn.
  for (Token token = 0; token < vocabulary.size(); ++token) {
    if (IsEndSpelling((*spellings)[token])) vocabulary.types[token] = TokenType::kControl;
    if (vocabulary.types[token] == TokenType::kUserDefined && IsSpaceMarks((*spellings)[token]))
      vocabulary.types[token] = TokenType::kNormal;
  }
  return vocabulary;
}

absl::StatusOr<std::optional<Token>> ReadId(const Metadata& metadata, const char* name, Token vocab_size) {
  const std::string key = absl::StrCat("tokenizer.ggml.", name, "_token_id");
  ASSIGN_OR_RETURN(const int64_t id, metadata.Int(key, kNoToken));
  if (id == kNoToken || id == static_cast<uint32_t>(kNoToken)) return std::optional<Token>();
  if (id < 0 || id >= vocab_size) {
    return Damaged(absl::StrCat(key, " is ", id, ", but the model has ", vocab_size, " tokens"));
  }
  return std::optional(static_cast<Token>(id));
}

absl::StatusOr<std::unique_ptr<FragmentEncoder>> CreateEncoder(const Metadata& metadata,
                                                               const Vocabulary& vocabulary) {
  ASSIGN_OR_RETURN(const std::string kind, metadata.String("tokenizer.ggml.model"));
  if (kind == "gpt2") return CreateByteBpe(metadata, vocabulary);
  if (kind == "llama") return CreateSentencePiece(metadata, vocabulary);
  if (kind == "gemma4") return CreateRankedSentencePiece(metadata, vocabulary);
  return absl::UnimplementedError(absl::StrCat(
      "the model's tokenizer (tokenizer.ggml.model) is ", Quoted(kind), ", which tandem does not know; ",
      "use a model with byte-level BPE (gpt2) or SentencePiece (llama, gemma4)"));
}

}  // namespace

struct Tokenizer::Parts {
  Parts(const Vocabulary& vocabulary, std::unique_ptr<FragmentEncoder> fragment_encoder)
      : encoder(std::move(fragment_encoder)), specials(vocabulary) {
    for (Token token = 0; token < vocabulary.size(); ++token) {
      const std::string& spelling = vocabulary.spellings[token];
      if (vocabulary.IsSpecial(token)) {
        bytes += spelling;
      } else if (vocabulary.types[token] != TokenType::kUnused) {
        encoder->Unspell(spelling, bytes);
      }
      offsets.push_back(bytes.size());
      is_control.push_back(vocabulary.IsControl(token));
      if (is_control.back() && IsEndSpelling(spelling)) end_of_generation.push_back(token);
    }
  }

  std::unique_ptr<FragmentEncoder> encoder;
  SpecialTokens specials;
  Normalizer normalizer;
  std::string bytes;  // Token t stands for bytes [offsets[t], offsets[t + 1]).
  std::vector<size_t> offsets = {0};
  std::vector<bool> is_control;
  std::vector<Token> end_of_generation;
  std::vector<Token> suppressed;
  std::optional<Token> bos;
  std::optional<Token> eos;
  bool add_bos = false;
};

Tokenizer::Tokenizer(std::shared_ptr<const Parts> parts) : parts_(std::move(parts)) {}

absl::StatusOr<Tokenizer> Tokenizer::Create(const Metadata& metadata) {
  ASSIGN_OR_RETURN(const Vocabulary vocabulary, ReadVocabulary(metadata));
  ASSIGN_OR_RETURN(std::unique_ptr<FragmentEncoder> encoder, CreateEncoder(metadata, vocabulary));
  auto parts = std::make_shared<Parts>(vocabulary, std::move(encoder));
  ASSIGN_OR_RETURN(parts->normalizer, Normalizer::Create(metadata));
  ASSIGN_OR_RETURN(parts->bos, ReadId(metadata, "bos", vocabulary.size()));
  ASSIGN_OR_RETURN(parts->eos, ReadId(metadata, "eos", vocabulary.size()));
  ASSIGN_OR_RETURN(parts->add_bos, metadata.Bool("tokenizer.ggml.add_bos_token",
                                                 parts->bos && parts->encoder->AddsBosByDefault()));
  // Gemma 4 needs it, though its early files say otherwise.
  parts->add_bos |= parts->bos && metadata.String("general.architecture").value_or("") == "gemma4";
  if (parts->add_bos && !parts->bos)
    return Damaged("the model asks for BOS but has no tokenizer.ggml.bos_token_id");
  std::vector<Token>& ends = parts->end_of_generation;
  for (const char* name : {"eos", "eot", "eom"}) {
    ASSIGN_OR_RETURN(const std::optional<Token> id, ReadId(metadata, name, vocabulary.size()));
    if (id && vocabulary.spellings[*id] == "<|eom|>") continue;  // It ends Muse Glimmer's thinking too.
    if (id && std::find(ends.begin(), ends.end(), *id) == ends.end()) ends.push_back(*id);
  }
  if (metadata.Has(kSuppressedKey)) {
    ASSIGN_OR_RETURN(const std::vector<int64_t>* ids, metadata.Ints(kSuppressedKey));
    for (const int64_t id : *ids) {
      if (id >= 0 && id < vocabulary.size()) parts->suppressed.push_back(static_cast<Token>(id));
    }
  }
  return Tokenizer(std::move(parts));
}

absl::StatusOr<std::vector<Token>> Tokenizer::Encode(std::string_view text,
                                                     const EncodeOptions& options) const {
  if (text.size() > kMaxTextBytes) {
    return absl::InvalidArgumentError(absl::StrCat("the text has ", text.size(), " bytes, over the limit of ",
                                                   kMaxTextBytes, "; give a shorter one"));
  }
  std::vector<Token> tokens;
  if (options.add_bos && parts_->add_bos) tokens.push_back(parts_->bos.value_or(kNoToken));
  size_t at = 0;
  const auto encode_until = [&](size_t end) {
    if (end == at) return absl::OkStatus();
    return parts_->encoder->Encode(parts_->normalizer.Apply(text.substr(at, end - at)), at == 0, tokens);
  };
  for (const SpecialTokens::Match& match : parts_->specials.FindAll(text, options)) {
    RETURN_IF_ERROR(encode_until(match.begin));
    tokens.push_back(match.token);
    at = match.begin + match.bytes;
  }
  RETURN_IF_ERROR(encode_until(text.size()));

  // SmolLM2, for one, has no token for some control characters. Hugging Face's tokenizer drops them
  // too, so the model has never seen one.
  if (const auto end = std::remove(tokens.begin(), tokens.end(), kNoToken); end != tokens.end()) {
    spdlog::warn("left out {} byte(s) of the text that the model's vocabulary has no token for",
                 tokens.end() - end);
    tokens.erase(end, tokens.end());
  }
  return tokens;
}

std::string_view Tokenizer::Bytes(Token token) const {
  if (token < 0 || token >= vocab_size()) return {};
  const size_t begin = parts_->offsets[token];
  return {parts_->bytes.data() + begin, parts_->offsets[token + 1] - begin};
}

std::string Tokenizer::Decode(absl::Span<const Token> tokens) const {
  StreamDecoder decoder(*this);
  std::string text;
  for (const Token token : tokens) text += decoder.Push(token);
  return text + decoder.Finish();
}

std::optional<Token> Tokenizer::FindSpecial(std::string_view spelling) const {
  const Token token = parts_->specials.Find(spelling);
  return token == kNoToken ? std::nullopt : std::optional(token);
}

bool Tokenizer::IsControl(Token token) const {
  return token >= 0 && token < vocab_size() && parts_->is_control[token];
}

bool Tokenizer::IsEndOfGeneration(Token token) const {
  const std::vector<Token>& ends = end_of_generation();
  return std::find(ends.begin(), ends.end(), token) != ends.end();
}

const std::vector<Token>& Tokenizer::end_of_generation() const { return parts_->end_of_generation; }
const std::vector<Token>& Tokenizer::suppressed() const { return parts_->suppressed; }
int Tokenizer::vocab_size() const { return static_cast<int>(parts_->is_control.size()); }
std::optional<Token> Tokenizer::bos() const { return parts_->bos; }
std::optional<Token> Tokenizer::eos() const { return parts_->eos; }

StreamDecoder::StreamDecoder(Tokenizer tokenizer) : tokenizer_(std::move(tokenizer)) {}

std::string StreamDecoder::Push(Token token) { return text_.Push(tokenizer_.Bytes(token)); }

std::string StreamDecoder::Finish() { return text_.Finish(); }

}  // namespace tandem
