#pragma once

#include "tools/convert/tiny_model.h"
