// Folders of images and files of tokens, as batches of tensors. It links with remat::loaders.
#pragma once

#include <remat/loaders/folder_walk.h>
#include <remat/loaders/image_folders.h>
#include <remat/loaders/order.h>
#include <remat/loaders/packed_documents.h>
#include <remat/loaders/segmented_images.h>
#include <remat/loaders/token_file.h>
