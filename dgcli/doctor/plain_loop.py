"""DomainBed's protocol as a plain PyTorch loop: per-image Pillow augmentation in loader workers, float32, and every
split scored at each evaluation. Run as a program in its own process, so that none of dgcli's tuning reaches it.
"""

import sys
import time
from pathlib import Path

import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, RandomSampler, random_split
from torchvision import datasets, models, transforms

TO_INPUT = [transforms.ToTensor(), transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]


def run(root: str, architecture: str, device: str, steps: int, size: int, batch: int, workers: int) -> float:
    """The seconds that a run takes, with the last domain as its target. It evaluates after its first and last step."""
    plain = transforms.Compose([transforms.Resize((size, size)), *TO_INPUT])
    random = [
        transforms.RandomResizedCrop(size, scale=(0.7, 1.0)),
        transforms.RandomHorizontalFlip(),
        transforms.ColorJitter(0.3, 0.3, 0.3, 0.3),
        transforms.RandomGrayscale(),
    ]
    augmented = transforms.Compose([*random, *TO_INPUT])
    torch.zeros(1, device=device)  # starting the device is no part of a run
    started = time.perf_counter()
    domains = sorted(Path(root).iterdir())
    folders = [datasets.ImageFolder(d, plain if d == domains[-1] else augmented) for d in domains]
    splits = [random_split(folder, [0.8, 0.2]) for folder in folders]
    training = [
        DataLoader(inside, batch, sampler=RandomSampler(inside, True, batch * steps), num_workers=workers)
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
        if step in (0, steps - 1):
            with torch.no_grad():
                for loader in scoring:
                    sum((network(x.to(device)).argmax(1).cpu() == y).sum().item() for x, y in loader)
    return time.perf_counter() - started


if __name__ == "__main__":
    root, architecture, device, *numbers = sys.argv[1:]
    print(run(root, architecture, device, *map(int, numbers)))
