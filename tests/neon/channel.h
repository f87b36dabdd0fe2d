// Lets the tests of an x86-64 machine run the aarch64 kernels. host.cpp is a backend that sends
// each task, with all the memory that it may touch, to guest.cpp under an emulator. The two
// processors lay out plain structs alike.
//
//   request: the task, the threads, the regions, and each region's bytes
//   answer:  an error or "", each writable region's bytes, and the task's result if it has one
#pragma once

#include <unistd.h>

#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include "common/backend.h"

namespace pykernels::neon {

static_assert(std::is_trivially_copyable_v<Task>);

struct Region {
  uintptr_t begin, end;
  bool writable;
};

class Channel {
 public:
  explicit Channel(int socket) : socket_(socket) {}

  void send(const void* data, size_t bytes) const { move(write, (const char*)data, bytes); }
  void receive(void* data, size_t bytes) const { move(read, (char*)data, bytes); }

  template <class T>
  void send(const T& value) const {
    send(&value, sizeof value);
  }

  template <class T>
  T receive() const {
    T value;
    receive(&value, sizeof value);
    return value;
  }

  template <class List>
  void send_list(const List& list) const {
    send(list.size());
    send(list.data(), list.size() * sizeof list[0]);
  }

  template <class List>
  List receive_list() const {
    List list;
    list.resize(receive<size_t>());
    receive(list.data(), list.size() * sizeof list[0]);
    return list;
  }

 private:
  template <class Call, class Byte>
  void move(Call call, Byte* data, size_t bytes) const {
    for (const Byte* end = data + bytes; data < end;) {
      const ssize_t moved = call(socket_, data, end - data);
      if (moved <= 0) throw std::runtime_error("the emulator has stopped");
      data += moved;
    }
  }

  int socket_;
};

}  // namespace pykernels::neon
