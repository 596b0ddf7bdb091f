// Choosing among the compiled instruction sets.
#pragma once

#include <string>
#include <vector>

#include "ops/cpu/kernels.h"

namespace wcacl::cpu {

std::vector<std::string> instruction_sets();  // those that this CPU has, best first
std::string instruction_set();
void set_instruction_set(const std::string& name);
const KernelTable& kernels();

bool uses_vnni();  // for int8 products, within the chosen instruction set
void allow_vnni(bool allowed);
Int8Product int8_product;

}  // namespace wcacl::cpu
