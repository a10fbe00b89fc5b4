#pragma once

namespace rankscope {

// Notes a C++ exception that nothing catches. A backend's watchdog ends its rank that way, and the
// SIGABRT alone would not tell a timeout from a fault of the device.
void watch_native_errors();

}  // namespace rankscope
