// The host's copy of the uploaded part of the arena.
#pragma once

#include <cstdint>
#include <span>

#include "jpeg/cuda/plan.h"
#include "jpeg/cuda/unstuff.h"

namespace keel::jpeg::cuda {

// Sets the job's failure if its markers are amiss. Threads may stage different files at once.
void stage_file(Plan& plan, size_t index, Job& job, uint8_t* arena, const Progress& progress = {});

// After every file.
void stage_control_block(const Plan& plan, std::span<Job* const> jobs, uint8_t* arena);

// Decodes a progressive file into `target`, which has the size of its slot, or sets the job's
// failure. Threads may stage different files at once.
void stage_coefficients(Job& job, uint8_t* target);

// Once the jobs have their images.
void stage_images(const Plan& plan, std::span<Job* const> jobs, uint8_t* arena);

// Fails the jobs that the index kernel flagged, once its flags are back in `arena`.
void note_damage(const Plan& plan, std::span<Job* const> jobs, uint8_t* arena);

}  // namespace keel::jpeg::cuda
