from recipes.compare import CompareRecipe

if __name__ == "__main__":
    CompareRecipe.main()
