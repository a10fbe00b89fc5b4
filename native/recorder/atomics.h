// Fields of the mapping are shared between threads, and plain integers so that the layout is fixed.
#pragma once

namespace rankscope {

template <class T>
T load_relaxed(const T& field) {
  return __atomic_load_n(&field, __ATOMIC_RELAXED);
}

template <class T, class Value>
void store_relaxed(T& field, Value value) {
  __atomic_store_n(&field, static_cast<T>(value), __ATOMIC_RELAXED);
}

template <class T, class Value>
void store_release(T& field, Value value) {
  __atomic_store_n(&field, static_cast<T>(value), __ATOMIC_RELEASE);
}

template <class T, class Value>
T add_relaxed(T& field, Value amount) {
  return __atomic_fetch_add(&field, static_cast<T>(amount), __ATOMIC_RELAXED);
}

}  // namespace rankscope
