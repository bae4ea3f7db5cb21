"""DomainBed's protocol as a plain PyTorch loop: per-image Pillow augmentation in loader workers, float32, and every
split scored at each evaluation. Run as a program in its own process, so that none of dgcli's tuning reaches it.
"""

import os
import sys
import time
from pathlib import Path

import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, RandomSampler, random_split
from torchvision import datasets, models, transforms

TO_INPUT = [transforms.ToTensor(), transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
PLAIN = transforms.Compose([transforms.Resize((224, 224)), *TO_INPUT])
AUGMENTED = transforms.Compose(
    [
        transforms.RandomResizedCrop(224, scale=(0.7, 1.0)),
        transforms.RandomHorizontalFlip(),
        transforms.ColorJitter(0.3, 0.3, 0.3, 0.3),
        transforms.RandomGrayscale(),
        *TO_INPUT,
    ]
)


def full_rationale_loss(features, weights, labels, bank, momentum=0.001):
    rationales = features[:, None] * weights
    for label in labels.unique():
        bank[label].lerp_(rationales.detach()[labels == label].mean(0), momentum)
    distances = (rationales - bank[labels]).square().sum((1, 2))
    return (distances / labels.bincount()[labels]).sum() / len(weights)


def run(root, architecture, steps, eval_every, device):
    """The seconds that a run takes, with the last domain as its target."""
    started, workers = time.perf_counter(), min(8, os.cpu_count())
    domains = sorted(Path(root).iterdir())
    folders = [datasets.ImageFolder(d, PLAIN if d == domains[-1] else AUGMENTED) for d in domains]
    splits = [random_split(folder, [0.8, 0.2]) for folder in folders]
    training = [
        DataLoader(inside, 32, sampler=RandomSampler(inside, True, 32 * steps), num_workers=workers)
        for inside, _ in splits[:-1]
    ]
    scoring = [DataLoader(part, 64, num_workers=workers, persistent_workers=True) for pair in splits for part in pair]
    # Evaluation mode is frozen batch norm here: a ResNet has no dropout.
    network = getattr(models, architecture)(num_classes=len(folders[0].classes)).to(device).eval()
    optimizer = torch.optim.Adam(network.parameters(), 5e-5)
    for step, batches in enumerate(zip(*training, strict=True)):
        x, y = (torch.cat([part.to(device) for part in parts]) for parts in zip(*batches, strict=True))
        loss = F.cross_entropy(network(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()
        if step % eval_every == 0 or step == steps - 1:
            with torch.no_grad():
                for loader in scoring:
                    sum((network(x.to(device)).argmax(1).cpu() == y).sum().item() for x, y in loader)
    return time.perf_counter() - started


if __name__ == "__main__":
    root, architecture, steps, eval_every, device = sys.argv[1:]
    print(run(root, architecture, int(steps), int(eval_every), device))
