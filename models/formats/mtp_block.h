// Finds a model's block for multi-token prediction, which files keep as a layer past the last.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "models/checkpoint.h"
#include "models/formats/gguf_header.h"

namespace tandem {

// The tensor by which such a block is known.
std::string MtpTensorName(int64_t layer);

// Whether the model is of a family that tandem drafts for, and has no block yet.
bool CanTakeMtpBlock(const Metadata& metadata);

// Makes the settings say that the model has the block, if it has its tensors.
void DeclareMtpBlock(Checkpoint& model);

// Gives a model of `layers` a block without weights. Its layer has the shapes of layer `like`, which attends,
// and its own matrix has `type`.
void AddMtpShapes(Checkpoint& model, int64_t layers, int64_t like, int64_t width, DType type);

// Of `paths`, the file that holds the block of the GGUF file `model`: mtp-NAME-Q4_K_M.gguf for
// NAME-Q4_K_M.gguf, or else the mtp-NAME-TYPE.gguf or mtp-NAME.gguf that is nearest in bits. It lies beside
// the model, or beside its folder if that is named for a type. Empty if there is none.
std::string ChooseMtpFile(const std::string& model, const std::vector<std::string>& paths);

// Takes the block from that file, if the model lacks one. A file that does not serve only gets a warning.
void AddMtpFile(const std::string& path, Checkpoint& model);

// Likewise for shapes, from a header.
void AddRemoteMtpFile(const RemoteFile& file, Checkpoint& model);

}  // namespace tandem
