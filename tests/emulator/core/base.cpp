#include "core/base.h"

#include <cstdarg>
#include <cstdio>

void fail(const char* format, ...) {
  char message[1024];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  throw Fault(message);
}
