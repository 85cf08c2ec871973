// Where modules lie in memory. That reveals two mistakes which C++ lets pass: a layer that is a plain member, and so is
// unknown to its parent, and a lambda that holds the address of a module that moves.
#pragma once

#include "module.h"

namespace flashgrad::detail {

void note_module_born(const nn::Module& module);
void note_module_gone(const nn::Module& module);

/// Whether the address is within the whole object, with the members of its subclass.
bool lies_in(uintptr_t address, const nn::Module& module);
/// Another module within that object, or null. A declared child lives elsewhere.
const nn::Module* module_inside(const nn::Module& module);

}  // namespace flashgrad::detail
