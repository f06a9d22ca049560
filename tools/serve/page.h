// The chat page, put together from the files in page/.
#pragma once

#include "tools/serve/http.h"

namespace tandem {

HttpResponse ChatPage();

}  // namespace tandem
